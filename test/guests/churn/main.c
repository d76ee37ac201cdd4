// Usage: churn SEED BALLAST_MIB FOLDER...
//
// It answers each HTTP request on port 8080 with its report. A request for /audit first asks every worker to compare its whole model.
#include "churn.h"
#include <malloc.h>
#include <netinet/in.h>
#include <sys/random.h>
#include <sys/socket.h>

enum { PORT = 8080, MEMORY_WORKERS = 3 };

static void start_workers(uint64_t seed, char **folders) {
	seed <<= 8;
	for (int i = 0; i < MEMORY_WORKERS; i++) start_worker("memory", &memory_trade, "", seed++);
	start_worker("heap", &heap_trade, "", seed++);
	for (char **folder = folders; *folder; folder++) {
		start_worker("files", &file_trade, *folder, seed++);
		start_worker("listing", &listing_trade, *folder, seed++);
	}
	start_worker("sockets", &socket_trade, "streams", seed++);
	start_worker("sockets", &socket_trade, "datagrams", seed++);
	start_worker("processes", &process_trade, "", seed++);
	start_worker("clocks", &clock_trade, "", seed++);
	// Each wait is followed by the end of a list.
	for (struct operation *wait = waits; wait->name; wait += 2) {
		struct trade *trade = calloc(1, sizeof *trade);
		MUST(trade);
		trade->operations = wait;
		start_worker("waits", trade, wait->name, seed++);
	}
}

static void answer(int client, uint64_t instance) {
	static char request[4096], body[32 << 10];
	size_t size = 0;
	do {
		ssize_t got = read(client, request + size, sizeof request - size);
		if (got <= 0) return;
		size += got;
	} while (!memmem(request, size, "\r\n\r\n", 4));
	if (memmem(request, size, " /audit ", 8)) request_audit();

	FILE *out = fmemopen(body, sizeof body, "w");
	MUST(out);
	fprintf(out, "{\"instance\": \"%016lx\", \"resumes\": %lu, \"raced\": %lu, ", instance, resumes, raced);
	write_report(out);
	fputs("}\n", out);
	fclose(out);
	dprintf(client, "HTTP/1.0 200 OK\r\nContent-Length: %zu\r\n\r\n%s", strlen(body), body);
}

static _Noreturn void serve(void) {
	uint64_t instance;
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};
	int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	MUST(getrandom(&instance, sizeof instance, 0) == sizeof instance);
	MUST(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 16) == 0);
	for (;;) {
		int client = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
		if (client < 0) continue;
		answer(client, instance);
		close(client);
	}
}

int main(int argc, char **argv) {
	run_role(argv);
	if (argc < 4) {
		fputs("usage: churn SEED BALLAST_MIB FOLDER...\n", stderr);
		return 2;
	}
	// The heap worker owns the break.
	mallopt(M_MMAP_THRESHOLD, 0);
	mallopt(M_TRIM_THRESHOLD, -1);
	// No handler runs but for a crash, so no wait has a reason to end early.
	sigset_t all;
	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, NULL);
	catch_crashes();
	make_ballast(strtoul(argv[2], NULL, 10) << 20);
	start_workers(strtoull(argv[1], NULL, 10), argv + 3);
	serve();
}
