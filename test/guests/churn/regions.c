#include "regions.h"

// The kernel chooses no address near this one, and it is within the smallest address space of arm64.
#define ARENA ((char *)0x2000000000)

enum { CHECKED_BY_CHILD = 24 };

static struct region regions[REGIONS];

size_t bytes(size_t pages) { return pages * getpagesize(); }

// A page between two regions keeps their mappings apart.
char *address(const struct region *region, size_t page) { return ARENA + bytes((region - regions) * (MOST_PAGES + 1) + page); }

struct region *take(enum wanted wanted) {
	for (int tries = 0; tries < 16; tries++) {
		struct region *region = &regions[below(REGIONS)];
		if (atomic_exchange(&region->taken, true)) continue;
		const struct mapping *m = &region->now;
		if (wanted == ANY || (wanted == EMPTY ? !m->pages : m->pages && (wanted == MAPPED || !m->shared))) return region;
		give_back(region);
	}
	return NULL;
}

void give_back(struct region *region) {
	if (region) region->taken = false;
}

static uint64_t word_of(const struct page *page, size_t i) { return i == 0 ? page->stamp : page->tag * (2 * i + 1); }

void write_page(char *at, struct page *page) {
	*page = (struct page){.tag = draw(), .stamp = draw()};
	for (size_t i = 0, words = bytes(1) / 8; i < words; i++) ((uint64_t *)at)[i] = word_of(page, i);
}

void stamp_page(char *at, struct page *page) {
	if (page->freed) write_page(at, page);
	else *(uint64_t *)at = page->stamp = draw();
}

void check_page(const char *content, const struct page *page, const char *at) {
	for (size_t i = 0, words = bytes(1) / 8; i < words; i++) {
		uint64_t got = ((const volatile uint64_t *)content)[i];
		EXPECT(got == word_of(page, i) || (page->freed && got == 0), "%p holds %#lx, not %#lx", (void *)(at + 8 * i), got, word_of(page, i));
	}
}

static void check_unmapped(const char *at) {
	unsigned char resident;
	EXPECT(mincore((void *)at, 1, &resident) < 0 && errno == ENOMEM, "%p is mapped", (void *)at);
}

// check_protection lets the kernel try what the mapping forbids.
static void check_protection(char *at, int protection) {
	if (!(protection & PROT_WRITE)) EXPECT(syscall(SYS_clock_gettime, CLOCK_MONOTONIC, at) < 0 && errno == EFAULT, "%p can be written", (void *)at);
	if (!(protection & PROT_READ)) EXPECT(access(at, F_OK) < 0 && errno == EFAULT, "%p can be read", (void *)at);
}

void check_region(const struct region *region) {
	const struct mapping *m = &region->now;
	check_unmapped(address(region, m->first + m->pages));
	if (!m->pages) return;
	check_unmapped(address(region, m->first) - bytes(1));
	check_protection(address(region, m->first), m->protection);
	for (size_t i = m->first; i < m->first + m->pages && m->protection & PROT_READ; i++) check_page(address(region, i), &m->page[i], address(region, i));
}

void audit_regions(void) {
	for (struct region *region = regions; region < regions + REGIONS; region++) {
		while (atomic_exchange(&region->taken, true)) nap(MILLISECOND);
		check_region(region);
		give_back(region);
	}
}

// check_inherited runs in a child. Its writes must not reach the parent.
static void check_inherited(struct region *region) {
	struct mapping *m = &region->now;
	if (m->not_forked) m->pages = 0;
	if (m->wiped_on_fork) memset(m->page, 0, sizeof m->page);
	check_region(region);
	if (m->pages && m->protection & PROT_WRITE) stamp_page(address(region, m->first), &m->page[m->first]);
}

// The other workers go on during the fork, in the regions that the child leaves alone.
void fork_and_check(int64_t linger) {
	struct region *held[CHECKED_BY_CHILD];
	for (size_t i = 0; i < COUNT(held); i++) held[i] = take(PRIVATE);
	pid_t child = fork();
	MUST(child >= 0);
	if (child == 0) {
		close_range(3, ~0U, 0);
		for (int pass = 0; pass < 2; pass++) {
			for (size_t i = pass; i < COUNT(held); i += 2)
				if (held[i]) check_inherited(held[i]);
			if (pass == 0) nap(linger);
		}
		_exit(0);
	}
	for (size_t i = 0; i < COUNT(held); i++) give_back(held[i]);
	reap(child, 0);
}
