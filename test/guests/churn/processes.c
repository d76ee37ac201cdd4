// Operations on children, threads and signals.
#include "churn.h"
#include <semaphore.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define QUEUED (SIGRTMIN + 1)
#define PING (SIGRTMIN + 2)
#define PROGRAM "/proc/self/exe"

enum { GUESTS = 6, MOST_QUEUED = 16 };

// A guest is a thread that keeps a secret on its stack, in its own storage and in its name until it is told to leave.
static struct guest {
	bool present;
	pthread_t thread;
	sem_t leave;
	uint64_t secret;
} guests[GUESTS];

// The companion is a child that lasts, and answers signals.
static pid_t companion;
static unsigned long long companion_started;
static int signals_queued, signals_taken;

static siginfo_t take_signal(int signal) {
	sigset_t set;
	siginfo_t info;
	sigemptyset(&set);
	sigaddset(&set, signal);
	// The waits have workers of their own.
	while (sigwaitinfo(&set, &info) != signal) MUST(errno == EINTR);
	return info;
}

void run_role(char **argv) {
	if (argv[1] && !strcmp(argv[1], "exit")) exit(atoi(argv[2]));
	while (argv[1] && !strcmp(argv[1], "companion")) {
		siginfo_t ping = take_signal(PING);
		MUST(sigqueue(ping.si_pid, PING, (union sigval){.sival_int = ~ping.si_int}) == 0);
	}
}

void reap(pid_t child, int want) {
	int status;
	MUST(waitpid(child, &status, 0) == child);
	EXPECT(!WIFEXITED(status) || WEXITSTATUS(status) != CHILD_MISMATCH, "child %d has found a mismatch, which is in the log", child);
	EXPECT(WIFEXITED(status) && WEXITSTATUS(status) == want, "child %d ended with the status %#x, not with exit(%d)", child, status, want);
}

static bool fork_lingering(void) {
	// Some moves find a child that shares the parent's pages, and most find none.
	fork_and_check(hurrying() ? 0 : below(400) * MILLISECOND);
	return true;
}

static bool execute(void) {
	char text[8], *argv[] = {"churn", "exit", text, NULL};
	int status = below(100);
	pid_t child;
	snprintf(text, sizeof text, "%d", status);
	if (one_in(2)) {
		MUST((errno = posix_spawn(&child, PROGRAM, NULL, NULL, argv, environ)) == 0);
	} else {
		MUST((child = fork()) >= 0);
		if (child == 0) MUST(execv(PROGRAM, argv) == 0);
	}
	// It is a zombie meanwhile.
	if (!hurrying()) nap(below(40) * MILLISECOND);
	reap(child, status);
	return true;
}

static unsigned long long start_time(pid_t process) {
	char text[1024];
	snprintf(text, sizeof text, "/proc/%d/stat", process);
	int fd = open(text, O_RDONLY | O_CLOEXEC);
	ssize_t size = read(fd, text, sizeof text - 1);
	MUST(size > 0 && close(fd) == 0);
	text[size] = 0;
	char *field = strrchr(text, ')');
	for (int number = 2; number < 22; number++) MUST((field = strchr(field + 1, ' ')));
	return strtoull(field, NULL, 10);
}

static bool ping_companion(void) {
	int value = draw();
	MUST(sigqueue(companion, PING, (union sigval){.sival_int = value}) == 0);
	siginfo_t answer = take_signal(PING);
	EXPECT(answer.si_int == ~value && answer.si_pid == companion, "process %d answered %d to %d", answer.si_pid, answer.si_int, value);
	return true;
}

static bool recognize_companion(void) {
	unsigned long long started = start_time(companion);
	EXPECT(started == companion_started, "a child started at %llu, and now at %llu", companion_started, started);
	return true;
}

static bool queue_signal(void) {
	if (signals_queued - signals_taken == MOST_QUEUED) return false;
	MUST((errno = pthread_sigqueue(pthread_self(), QUEUED, (union sigval){.sival_int = signals_queued++})) == 0);
	return true;
}

static bool take_queued_signal(void) {
	sigset_t pending;
	MUST(sigpending(&pending) == 0);
	EXPECT(sigismember(&pending, QUEUED) == (signals_taken < signals_queued), "%d signals should be pending", signals_queued - signals_taken);
	if (signals_taken == signals_queued) return false;
	int value = take_signal(QUEUED).si_int;
	EXPECT(value == signals_taken, "signal %d came in place of %d", value, signals_taken);
	signals_taken++;
	return true;
}

static void *stay(void *argument) {
	static _Thread_local volatile uint64_t stored;
	struct guest *guest = argument;
	volatile uint64_t stacked = stored = guest->secret;
	char name[16], now_named[16];
	pid_t id = gettid();
	snprintf(name, sizeof name, "%x", (unsigned)guest->secret);
	MUST(prctl(PR_SET_NAME, name) == 0);
	MUST(sem_wait(&guest->leave) == 0);
	MUST(prctl(PR_GET_NAME, now_named) == 0);
	MUST(stacked == guest->secret && stored == guest->secret && gettid() == id && !strcmp(name, now_named));
	return guest;
}

static bool come_or_go(void) {
	struct guest *guest = &guests[below(GUESTS)];
	void *result;
	if (guest->present) {
		MUST(sem_post(&guest->leave) == 0 && pthread_join(guest->thread, &result) == 0 && result == guest);
	} else {
		guest->secret = draw();
		sem_init(&guest->leave, 0, 0);
		guest->thread = start_helper(stay, guest);
	}
	guest->present = !guest->present;
	return true;
}

static void begin(const char *unused) {
	(void)unused;
	MUST((errno = posix_spawn(&companion, PROGRAM, NULL, NULL, (char *[]){"churn", "companion", NULL}, environ)) == 0);
	companion_started = start_time(companion);
}

static void audit(void) {
	ping_companion();
	recognize_companion();
	while (take_queued_signal()) {}
}

struct trade process_trade = {begin, audit, (struct operation[]){
	{"fork a child that lingers", 2, fork_lingering}, {"exec", 3, execute}, {"signal a child", 10, ping_companion},
	{"read a child's start time", 5, recognize_companion}, {"queue a signal", 12, queue_signal}, {"take a signal", 10, take_queued_signal},
	{"start or join a thread", 12, come_or_go}, {0},
}};
