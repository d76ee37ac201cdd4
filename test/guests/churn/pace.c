// Churn spends its CPU time where it counts: between a resume and the arrival of its last page.
#include "churn.h"

#define IDLE (12 * MILLISECOND)
#define LEAST_HURRY (30 * MILLISECOND)
#define MOST_HURRY (700 * MILLISECOND)
// The monotonic clock leaves out a pause, and the real one does not. No pause is shorter than this.
#define LEAST_PAUSE (10 * MILLISECOND)
#define BALLAST_KEY 0x62616c6c61737400

enum { SAMPLES = 16 };

atomic_ulong resumes, raced;
static uint64_t *ballast;
static size_t ballast_bytes;
static pthread_mutex_t watching = PTHREAD_MUTEX_INITIALIZER;
static int64_t skew, resumed_at;
static atomic_bool hurry, loading;

int64_t now(clockid_t clock) {
	struct timespec time;
	MUST(clock_gettime(clock, &time) == 0);
	return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

void nap(int64_t nanoseconds) {
	nanosleep(&(struct timespec){nanoseconds / (1000 * MILLISECOND), nanoseconds % (1000 * MILLISECOND)}, NULL);
}

// read_skew returns how far the real clock is ahead of the monotonic one, which only a move changes.
static int64_t read_skew(void) {
	for (;;) {
		int64_t before = now(CLOCK_MONOTONIC), real = now(CLOCK_REALTIME);
		if (llabs(now(CLOCK_MONOTONIC) - before) < MILLISECOND) return real - before;
	}
}

void make_ballast(size_t bytes) {
	ballast_bytes = bytes;
	ballast = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	// What a child shares is restored inside the pause.
	MUST(ballast != MAP_FAILED && madvise(ballast, bytes, MADV_DONTFORK) == 0);
	for (size_t i = 0; i < bytes / 8; i++) ballast[i] = BALLAST_KEY + i;
	skew = read_skew();
}

void audit_ballast(void) {
	for (size_t i = 0; i < ballast_bytes / 8; i++)
		EXPECT(ballast[i] == BALLAST_KEY + i, "the ballast has %#lx at %p", ballast[i], (void *)&ballast[i]);
}

static bool ballast_arrived(void) {
	for (size_t i = 0; i < SAMPLES; i++) {
		unsigned char resident;
		MUST(mincore((char *)ballast + ballast_bytes / SAMPLES * i, 1, &resident) == 0);
		if (!(resident & 1)) return false;
	}
	return true;
}

static void watch(void) {
	int64_t latest = read_skew();
	if (llabs(latest - skew) > LEAST_PAUSE) {
		resumes++;
		resumed_at = now(CLOCK_MONOTONIC);
		hurry = loading = true;
	}
	skew = latest;
	if (!hurry) return;
	int64_t since = now(CLOCK_MONOTONIC) - resumed_at;
	loading = loading && since < MOST_HURRY && !ballast_arrived();
	hurry = loading || since < LEAST_HURRY;
}

bool hurrying(void) { return hurry; }

void pace(void) {
	if (!hurry) nap(IDLE);
	if (pthread_mutex_trylock(&watching) == 0) {
		watch();
		pthread_mutex_unlock(&watching);
	}
	if (loading) raced++;
}
