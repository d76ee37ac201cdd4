// The threads that run operations, and what they report.
#include "churn.h"
#include <stdarg.h>

struct worker {
	char name[64];
	struct trade *trade;
	const char *argument;
	uint64_t seed;
	const char *_Atomic doing;
	atomic_uint audited;
	atomic_bool failed;
	char mismatch[400];
};

enum { MOST_WORKERS = 40 };
static struct worker workers[MOST_WORKERS];
static size_t worker_count;
static atomic_uint audits_requested = 1;
static pid_t main_process;
static _Thread_local struct worker *self;

_Noreturn void mismatch(const char *format, ...) {
	char text[sizeof self->mismatch];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(text, sizeof text, format, arguments);
	va_end(arguments);
	for (char *c = text; *c; c++)
		if (*c == '"' || *c == '\\' || *c < ' ') *c = '\'';
	char line[2 * sizeof text];
	int size = snprintf(line, sizeof line, "MISMATCH in process %d, %s: %s\n", getpid(), self ? self->name : "main", text);
	if (write(STDERR_FILENO, line, size) < 0 || !self || getpid() != main_process) _exit(CHILD_MISMATCH);
	strcpy(self->mismatch, text);
	self->failed = true;
	for (;;) pause();
}

static void crashed(int signal, siginfo_t *info, void *context) {
	(void)context;
	mismatch("signal %d with code %d at %p", signal, info->si_code, info->si_addr);
}

void catch_crashes(void) {
	sigset_t crashes;
	sigemptyset(&crashes);
	for (const int *signal = (const int[]){SIGSEGV, SIGBUS, SIGILL, 0}; *signal; signal++) {
		sigaddset(&crashes, *signal);
		MUST(sigaction(*signal, &(struct sigaction){.sa_sigaction = crashed, .sa_flags = SA_SIGINFO}, NULL) == 0);
	}
	sigprocmask(SIG_UNBLOCK, &crashes, NULL);
	main_process = getpid();
}

static pthread_t start_thread(void *(*run)(void *), void *argument) {
	pthread_t thread;
	pthread_attr_t small;
	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 1 << 20);
	MUST((errno = pthread_create(&thread, &small, run, argument)) == 0);
	return thread;
}

struct errand {
	struct worker *worker;
	void *(*run)(void *), *argument;
	pthread_barrier_t taken;
};

static void *run_errand(void *argument) {
	struct errand *given = argument;
	void *(*run)(void *) = given->run;
	self = given->worker;
	argument = given->argument;
	pthread_barrier_wait(&given->taken);
	return run(argument);
}

pthread_t start_helper(void *(*run)(void *), void *argument) {
	struct errand errand = {.worker = self, .run = run, .argument = argument};
	pthread_barrier_init(&errand.taken, NULL, 2);
	pthread_t thread = start_thread(run_errand, &errand);
	pthread_barrier_wait(&errand.taken);
	pthread_barrier_destroy(&errand.taken);
	return thread;
}

static struct operation *choose(struct operation *operations) {
	size_t total = 0;
	for (struct operation *o = operations; o->name; o++) total += o->weight;
	for (size_t left = below(total); left >= operations->weight; operations++) left -= operations->weight;
	return operations;
}

static void *work(void *worker) {
	self = worker;
	seed_thread(self->seed);
	if (self->trade->begin) self->trade->begin(self->argument);
	for (;; pace()) {
		unsigned requested = audits_requested;
		if (self->audited != requested) {
			self->doing = "audit";
			if (self->trade->audit) self->trade->audit();
			self->audited = requested;
		}
		struct operation *operation = choose(self->trade->operations);
		self->doing = operation->name;
		if (operation->run()) operation->count++;
	}
	return NULL;
}

void start_worker(const char *name, struct trade *trade, const char *argument, uint64_t seed) {
	MUST(worker_count < MOST_WORKERS);
	struct worker *worker = &workers[worker_count++];
	*worker = (struct worker){.trade = trade, .argument = argument, .seed = seed, .doing = "begin"};
	snprintf(worker->name, sizeof worker->name, "%s%s%s", name, *argument ? " " : "", argument);
	start_thread(work, worker);
}

void request_audit(void) { audits_requested++; }

static void write_counts(FILE *out) {
	const char *comma = "";
	for (size_t i = 0; i < worker_count; i++) {
		bool repeated = false;
		for (size_t earlier = 0; earlier < i; earlier++) repeated |= workers[earlier].trade == workers[i].trade;
		for (struct operation *o = workers[i].trade->operations; o->name && !repeated; o++, comma = ", ")
			fprintf(out, "%s\"%s\": %lu", comma, o->name, o->count);
	}
}

void write_report(FILE *out) {
	fputs("\"workers\": [", out);
	for (struct worker *w = workers; w < workers + worker_count; w++)
		fprintf(out, "%s{\"name\": \"%s\", \"doing\": \"%s\", \"audited\": %s, \"mismatch\": \"%s\"}", w == workers ? "" : ", ",
			w->name, w->doing, w->audited == audits_requested ? "true" : "false", w->failed ? w->mismatch : "");
	fputs("], \"counts\": {", out);
	write_counts(out);
	fputs("}", out);
}
