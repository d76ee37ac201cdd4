// A slow listing of a large folder, in which other entries come and go. It must yield each lasting one once.
#include "churn.h"
#include <dirent.h>
#include <limits.h>
#include <stddef.h>

enum { ENTRIES = 400, PASSING = 8 };

static _Thread_local char folder[PATH_MAX];
static _Thread_local int listing;
static _Thread_local bool seen[ENTRIES];
static _Thread_local unsigned long passed;

static void open_listing(void) { MUST((listing = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) >= 0); }

static void create(const char *kind, unsigned long number) {
	char name[64];
	snprintf(name, sizeof name, "%s-%lu", kind, number);
	MUST(mknodat(listing, name, S_IFREG | 0600, 0) == 0);
}

static void start_again(void) {
	for (size_t i = 0; i < ENTRIES; i++) EXPECT(seen[i], "the listing left out lasting-%zu", i);
	memset(seen, 0, sizeof seen);
	if (one_in(2)) {
		MUST(lseek(listing, 0, SEEK_SET) == 0);
	} else {
		close(listing);
		open_listing();
	}
}

// read_entries returns false at the listing's end.
static bool read_entries(void) {
	_Alignas(struct dirent64) char buffer[256];
	ssize_t size = getdents64(listing, buffer, 64 + below(sizeof buffer - 64));
	MUST(size >= 0);
	for (char *at = buffer; at < buffer + size; at += ((struct dirent64 *)at)->d_reclen) {
		size_t i;
		if (sscanf(at + offsetof(struct dirent64, d_name), "lasting-%zu", &i) != 1) continue;
		EXPECT(i < ENTRIES && !seen[i], "the listing yielded lasting-%zu twice", i);
		seen[i] = true;
	}
	if (size == 0) start_again();
	return size > 0;
}

static bool list(void) {
	read_entries();
	return true;
}

static bool replace_entry(void) {
	char name[64];
	create("passing", passed + PASSING);
	snprintf(name, sizeof name, "passing-%lu", passed++);
	MUST(unlinkat(listing, name, 0) == 0);
	return true;
}

static void begin(const char *parent) {
	snprintf(folder, sizeof folder, "%s/listed", parent);
	MUST(mkdir(folder, 0700) == 0);
	open_listing();
	// 7 has no factor in common with ENTRIES, so the order of creation is not that of the names.
	for (size_t i = 0; i < ENTRIES; i++) create("lasting", i * 7 % ENTRIES);
	for (size_t i = 0; i < PASSING; i++) create("passing", i);
}

static void audit(void) {
	while (read_entries()) {}
}

struct trade listing_trade = {begin, audit, (struct operation[]){{"list a folder", 12, list}, {"change a listed folder", 1, replace_entry}, {0}}};
