// The model of the mappings that all memory workers share.
#pragma once
#include "churn.h"

enum { REGIONS = 256, MOST_PAGES = 48 };

// A page holds the pattern of its tag, but for its first word, which is the stamp. Both are 0 in a new page.
struct page {
	uint64_t tag, stamp;
	// freed pages were given to MADV_FREE, so they may turn to zeros.
	bool freed;
};

// A mapping is one area to the kernel. Without pages there is none.
struct mapping {
	size_t first, pages;
	int protection;
	bool shared, locked, wiped_on_fork, not_forked;
	// page is indexed from the region's start.
	struct page page[MOST_PAGES];
};

// A region is a range of addresses that has at most one mapping, and one thread at a time.
struct region {
	atomic_bool taken;
	struct mapping now;
};

enum wanted { EMPTY, MAPPED, PRIVATE, ANY };

// take returns a random region that is as wanted, or NULL if it finds none soon.
struct region *take(enum wanted wanted);
void give_back(struct region *region);
char *address(const struct region *region, size_t page);
size_t bytes(size_t pages);

// write_page gives a page new content, and stamp_page changes only its first word.
void write_page(char *at, struct page *page);
void stamp_page(char *at, struct page *page);
// check_page compares content, which may be a copy of the page at an address.
void check_page(const char *content, const struct page *page, const char *at);
// check_region compares bounds, protection and whatever content can be read.
void check_region(const struct region *region);
void audit_regions(void);
