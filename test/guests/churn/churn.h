// Churn does random things to its memory, files, sockets and processes on several threads, and compares
// each outcome with a model of its own. It cannot tell from those outcomes that it was moved, or the move is wrong.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MILLISECOND 1000000LL

// An operation returns false if the model's state gave it nothing to do.
struct operation {
	const char *name;
	unsigned weight;
	bool (*run)(void);
	atomic_ulong count;
};

// A trade is what one or more worker threads do. Its functions run on the worker's thread.
struct trade {
	// begin, if set, makes the model.
	void (*begin)(const char *argument);
	// audit, if set, compares the whole model.
	void (*audit)(void);
	// operations ends with one that has no name.
	struct operation *operations;
};

extern struct trade memory_trade, heap_trade, file_trade, listing_trade, socket_trade, process_trade, clock_trade;
// Each of these has a thread that does nothing else, so that every move interrupts it.
extern struct operation waits[];

// worker.c

void start_worker(const char *name, struct trade *trade, const char *argument, uint64_t seed);
void request_audit(void);
// write_report describes all workers in JSON.
void write_report(FILE *out);
// mismatch records what went wrong and stops the calling thread. In a forked child it ends the process.
_Noreturn void mismatch(const char *format, ...) __attribute__((format(printf, 1, 2)));
void catch_crashes(void);
// start_helper runs a thread whose mismatches count as the calling worker's.
pthread_t start_helper(void *(*run)(void *), void *argument);

#define EXPECT(holds, ...) ((holds) ? (void)0 : mismatch(__VA_ARGS__))
#define MUST(holds) EXPECT(holds, "%s:%d: not %s (%m)", __FILE_NAME__, __LINE__, #holds)

// random.c: each worker draws from a sequence of its own. The scheduler decides how they interleave.

void seed_thread(uint64_t seed);
uint64_t draw(void);
static inline size_t below(size_t limit) { return draw() % limit; }
static inline bool one_in(size_t n) { return below(n) == 0; }
uint64_t scramble(uint64_t value);
// fill_bytes gives the part of the endless stream called key that begins at offset.
void fill_bytes(unsigned char *out, size_t size, uint64_t key, uint64_t offset);

// pace.c

int64_t now(clockid_t clock);
void nap(int64_t nanoseconds);
// make_ballast maps memory that keeps the loader busy after a resume.
void make_ballast(size_t bytes);
void audit_ballast(void);
// pace comes between two operations. It idles, except just after a resume.
void pace(void);
bool hurrying(void);
// raced counts the operations that began while a part of the ballast had yet to arrive.
extern atomic_ulong resumes, raced;

// regions.c

// fork_and_check has a child compare its memory with the parent's model, after it has lingered for that long.
void fork_and_check(int64_t linger);

// processes.c

// The exit status of a child that has recorded a mismatch.
enum { CHILD_MISMATCH = 101 };
// reap waits for a child, and requires its exit status.
void reap(pid_t child, int status);
// run_role is the main function of the programs that churn executes. It returns if argv names none.
void run_role(char **argv);
