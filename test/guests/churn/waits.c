// Waits for what never comes, which must end by their timeouts and no sooner; and clocks, which must not go back.
#include "churn.h"
#include <linux/futex.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/socket.h>

// A socket's timeout is counted in ticks, the first of which has begun.
#define TICK (10 * MILLISECOND)

static _Thread_local int64_t began, timeout;

static struct timespec begin_wait(void) {
	timeout = (100 + below(200)) * MILLISECOND;
	began = now(CLOCK_MONOTONIC);
	return (struct timespec){.tv_nsec = timeout};
}

// timed_out takes a call's result, and the error by which it tells of a timeout, or 0 if it returns 0.
static bool timed_out(long result, int error) {
	EXPECT(error ? result < 0 && errno == error : result == 0, "the wait returned %ld (%m)", result);
	int64_t waited = now(CLOCK_MONOTONIC) - began;
	EXPECT(waited >= timeout - TICK, "a wait of %lld ms ended after %lld", timeout / MILLISECOND, waited / MILLISECOND);
	return true;
}

// silent returns a socket on which nothing arrives.
static int silent(void) {
	static _Thread_local int pair[2];
	if (!pair[0]) MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) == 0);
	return pair[0];
}

static bool in_epoll(void) {
	static int set;
	struct epoll_event event = {.events = EPOLLIN};
	if (!set) MUST((set = epoll_create1(EPOLL_CLOEXEC)) > 0 && epoll_ctl(set, EPOLL_CTL_ADD, silent(), &event) == 0);
	return timed_out(epoll_wait(set, &event, 1, begin_wait().tv_nsec / MILLISECOND), 0);
}

static bool in_poll(void) { return timed_out(poll(&(struct pollfd){.fd = silent(), .events = POLLIN}, 1, begin_wait().tv_nsec / MILLISECOND), 0); }

static bool in_select(void) { return timed_out(select(0, NULL, NULL, NULL, &(struct timeval){.tv_usec = begin_wait().tv_nsec / 1000}), 0); }

static bool in_sleep(void) {
	struct timespec time = begin_wait();
	return timed_out(nanosleep(&time, NULL), 0);
}

static bool in_futex(void) {
	struct timespec time = begin_wait();
	return timed_out(syscall(SYS_futex, &(int){0}, FUTEX_WAIT_PRIVATE, 0, &time), ETIMEDOUT);
}

static bool in_sigtimedwait(void) {
	sigset_t unsent;
	sigemptyset(&unsent);
	sigaddset(&unsent, SIGUSR2);
	struct timespec time = begin_wait();
	return timed_out(sigtimedwait(&unsent, NULL, &time), EAGAIN);
}

static bool in_recv(void) {
	struct timeval time = {.tv_usec = begin_wait().tv_nsec / 1000};
	MUST(setsockopt(silent(), SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time) == 0);
	return timed_out(recv(silent(), &(char){0}, 1, 0), EAGAIN);
}

struct operation waits[] = {
	{"epoll_wait", 1, in_epoll}, {0}, {"poll", 1, in_poll}, {0}, {"select", 1, in_select}, {0}, {"nanosleep", 1, in_sleep}, {0},
	{"futex", 1, in_futex}, {0}, {"sigtimedwait", 1, in_sigtimedwait}, {0}, {"recv with a timeout", 1, in_recv}, {0}, {0},
};

static void advance(int64_t *last, int64_t reading, const char *clock) {
	EXPECT(reading >= *last, "%s went back from %ld to %ld", clock, *last, reading);
	*last = reading;
}

static bool read_clocks(void) {
	static int64_t monotonic, boot, process, thread, usage;
	struct rusage used;
	advance(&monotonic, now(CLOCK_MONOTONIC), "CLOCK_MONOTONIC");
	advance(&boot, now(CLOCK_BOOTTIME), "CLOCK_BOOTTIME");
	advance(&process, now(CLOCK_PROCESS_CPUTIME_ID), "CLOCK_PROCESS_CPUTIME_ID");
	advance(&thread, now(CLOCK_THREAD_CPUTIME_ID), "CLOCK_THREAD_CPUTIME_ID");
	MUST(getrusage(RUSAGE_SELF, &used) == 0);
	advance(&usage, (used.ru_utime.tv_sec + used.ru_stime.tv_sec) * 1000000 + used.ru_utime.tv_usec + used.ru_stime.tv_usec, "getrusage");
	return true;
}

struct trade clock_trade = {.operations = (struct operation[]){{"read the clocks", 1, read_clocks}, {0}}};
