// Operations on the break.
#include "regions.h"

enum { HEAP_PAGES = 256 };

static char *base;
static size_t pages;
static struct page heap[HEAP_PAGES];

static char *set_break(char *to) { return (char *)syscall(SYS_brk, to); }

static bool resize(void) {
	EXPECT(set_break(NULL) == base + bytes(pages), "the break is at %p, not %p", (void *)set_break(NULL), (void *)(base + bytes(pages)));
	pages = below(HEAP_PAGES);
	MUST(set_break(base + bytes(pages)) == base + bytes(pages));
	memset(&heap[pages], 0, (HEAP_PAGES - pages) * sizeof *heap);
	return true;
}

static bool use(void) {
	if (!pages) return false;
	size_t i = below(pages);
	check_page(base + bytes(i), &heap[i], base + bytes(i));
	write_page(base + bytes(i), &heap[i]);
	return true;
}

static void begin(const char *unused) {
	(void)unused;
	base = (char *)bytes((uintptr_t)set_break(NULL) / bytes(1) + 1);
	MUST(set_break(base) == base);
}

static void audit(void) {
	for (size_t i = 0; i < pages; i++) check_page(base + bytes(i), &heap[i], base + bytes(i));
	audit_ballast();
}

struct trade heap_trade = {begin, audit, (struct operation[]){{"brk", 1, resize}, {"use the heap", 12, use}, {0}}};
