// Operations on mappings. Most leave the content untouched, so that it may still be on its way when the next one comes.
#include "regions.h"
#include <sched.h>
#include <sys/resource.h>

#define READ_WRITE (PROT_READ | PROT_WRITE)

static atomic_long lockable_pages;
static _Thread_local int relay[2];

static char *start(const struct region *r) { return address(r, r->now.first); }
static size_t size(const struct region *r) { return bytes(r->now.pages); }
static size_t some_page(const struct region *r) { return r->now.first + below(r->now.pages); }

// with runs an operation on a region, if there is one.
static bool with(enum wanted wanted, bool (*operate)(struct region *)) {
	struct region *r = take(wanted);
	bool done = r && operate(r);
	give_back(r);
	return done;
}

// with_both also gives it a second one.
static bool with_both(enum wanted first, enum wanted second, bool (*operate)(struct region *, struct region *)) {
	struct region *a = take(first), *b = take(second);
	bool done = a && b && operate(a, b);
	give_back(a);
	give_back(b);
	return done;
}

static void map_at(struct region *r, size_t first, size_t pages, bool shared) {
	r->now = (struct mapping){.first = first, .pages = pages, .protection = READ_WRITE, .shared = shared};
	MUST(mmap(start(r), size(r), READ_WRITE, (shared ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == start(r));
}

static bool map_new(struct region *r) {
	size_t pages = 1 + below(MOST_PAGES);
	map_at(r, below(MOST_PAGES - pages + 1), pages, one_in(16));
	for (size_t i = r->now.first; i < r->now.first + pages; i++)
		if (!one_in(5)) write_page(address(r, i), &r->now.page[i]);
	return true;
}

static bool map_over(struct region *r) {
	if (r->now.locked) return false;
	map_at(r, r->now.first, r->now.pages, false);
	return true;
}

// unmap removes the head, the tail or all of a mapping.
static bool unmap(struct region *r) {
	struct mapping *m = &r->now;
	size_t pages = one_in(2) ? m->pages : 1 + below(m->pages);
	bool head = one_in(2);
	MUST(munmap(head ? start(r) : start(r) + size(r) - bytes(pages), bytes(pages)) == 0);
	if (m->locked) lockable_pages += pages;
	if (head) m->first += pages;
	m->pages -= pages;
	return true;
}

static bool write_pages(struct region *r) {
	if (r->now.protection != READ_WRITE) return false;
	for (size_t n = 1 + below(4); n > 0; n--) {
		size_t i = some_page(r);
		(one_in(2) ? write_page : stamp_page)(address(r, i), &r->now.page[i]);
	}
	return true;
}

static bool read_pages(struct region *r) {
	check_region(r);
	return true;
}

// through_kernel has system calls be the first to read one page and to write another.
static bool through_kernel(struct region *r) {
	if (r->now.protection != READ_WRITE) return false;
	size_t from = some_page(r), to = some_page(r);
	if (r->now.page[from].freed) return false;
	MUST(write(relay[1], address(r, from), bytes(1)) == (ssize_t)bytes(1));
	MUST(read(relay[0], address(r, to), bytes(1)) == (ssize_t)bytes(1));
	r->now.page[to] = r->now.page[from];
	check_page(address(r, to), &r->now.page[to], address(r, from));
	return true;
}

static bool protect(struct region *r) {
	r->now.protection = r->now.protection != READ_WRITE || !one_in(3) ? READ_WRITE : one_in(2) ? PROT_READ : PROT_NONE;
	MUST(mprotect(start(r), size(r), r->now.protection) == 0);
	return true;
}

static bool grow(struct region *r) {
	struct mapping *m = &r->now;
	size_t end = m->first + m->pages;
	if (m->locked || end == MOST_PAGES) return false;
	size_t more = 1 + below(MOST_PAGES - end);
	MUST(mremap(start(r), size(r), size(r) + bytes(more), 0) == start(r));
	memset(&m->page[end], 0, more * sizeof *m->page);
	m->pages += more;
	return true;
}

// move_tail moves the last pages of a mapping to the same place in another region, over whatever is there.
static void move_tail(struct region *from, struct region *to, size_t pages, int flags) {
	size_t first = from->now.first + from->now.pages - pages;
	MUST(mremap(address(from, first), bytes(pages), bytes(pages), MREMAP_MAYMOVE | MREMAP_FIXED | flags, address(to, first)) == address(to, first));
	to->now = from->now;
	to->now.first = first;
	to->now.pages = pages;
	if (flags & MREMAP_DONTUNMAP) memset(&from->now.page[first], 0, pages * sizeof *from->now.page);
	else from->now.pages -= pages;
}

static bool move(struct region *from, struct region *to) {
	move_tail(from, to, one_in(4) ? 1 + below(from->now.pages) : from->now.pages, 0);
	return true;
}

static bool move_and_keep(struct region *from, struct region *to) {
	if (from->now.locked) return false;
	move_tail(from, to, from->now.pages, MREMAP_DONTUNMAP);
	return true;
}

static bool move_over(struct region *from, struct region *to) {
	struct mapping old = to->now;
	if (old.locked) return false;
	move_tail(from, to, from->now.pages, 0);
	size_t end = to->now.first + to->now.pages;
	if (to->now.first > 0) MUST(munmap(address(to, 0), bytes(to->now.first)) == 0);
	if (end < MOST_PAGES) MUST(munmap(address(to, end), bytes(MOST_PAGES - end)) == 0);
	return true;
}

// A follower fills a range as soon as it is empty, which is before the call that empties it has returned.
struct follower {
	char *hole, *from;
	size_t size;
};

static void *follow(void *argument) {
	struct follower *f = argument;
	for (unsigned char resident; mincore(f->hole, 1, &resident) == 0;) sched_yield();
	MUST(mremap(f->from, f->size, f->size, MREMAP_MAYMOVE | MREMAP_FIXED, f->hole) == f->hole);
	return NULL;
}

static bool move_behind(struct region *leader, struct region *second) {
	struct region *to = take(EMPTY);
	size_t first = leader->now.first;
	bool fits = to && first + second->now.pages <= MOST_PAGES;
	if (fits) {
		struct follower follower = {start(leader), start(second), size(second)};
		pthread_t thread = start_helper(follow, &follower);
		move_tail(leader, to, leader->now.pages, 0);
		pthread_join(thread, NULL);
		leader->now = second->now;
		leader->now.first = first;
		memcpy(&leader->now.page[first], &second->now.page[second->now.first], second->now.pages * sizeof(struct page));
		second->now.pages = 0;
	}
	give_back(to);
	return fits;
}

// discard gives advice on a range. A lock must make the kernel refuse it.
static bool discard(struct region *r, int advice) {
	struct mapping *m = &r->now;
	if (advice == MADV_REMOVE && (!m->shared || m->protection != READ_WRITE)) return false;
	size_t first = some_page(r), pages = 1 + below(m->first + m->pages - first);
	int result = madvise(address(r, first), bytes(pages), advice);
	if (m->locked) {
		EXPECT(result < 0 && errno == EINVAL, "%p is no longer locked", (void *)start(r));
		return true;
	}
	MUST(result == 0);
	for (struct page *page = &m->page[first]; page < &m->page[first + pages]; page++) {
		if (advice == MADV_FREE) page->freed = true;
		else if (advice == MADV_REMOVE || !m->shared) *page = (struct page){0};
	}
	return true;
}

static bool dont_need(struct region *r) { return discard(r, MADV_DONTNEED); }
static bool free_lazily(struct region *r) { return discard(r, MADV_FREE); }
static bool remove_shared(struct region *r) { return discard(r, MADV_REMOVE); }

static bool wipe_on_fork(struct region *r) {
	r->now.wiped_on_fork = one_in(3);
	MUST(madvise(start(r), size(r), r->now.wiped_on_fork ? MADV_WIPEONFORK : MADV_KEEPONFORK) == 0);
	return true;
}

static bool dont_fork(struct region *r) {
	r->now.not_forked = one_in(4);
	MUST(madvise(start(r), size(r), r->now.not_forked ? MADV_DONTFORK : MADV_DOFORK) == 0);
	return true;
}

static bool lock(struct region *r) {
	struct mapping *m = &r->now;
	if (m->locked) {
		MUST(munlock(start(r), size(r)) == 0);
		lockable_pages += m->pages;
	} else if ((lockable_pages -= m->pages) < 0 || m->protection != READ_WRITE) {
		lockable_pages += m->pages;
		return false;
	} else {
		MUST(mlock(start(r), size(r)) == 0);
	}
	m->locked = !m->locked;
	return true;
}

#define ON_ONE(name, wanted) static bool do_##name(void) { return with(wanted, name); }
#define ON_TWO(name, first, second) static bool do_##name(void) { return with_both(first, second, name); }
ON_ONE(map_new, EMPTY) ON_ONE(map_over, MAPPED) ON_ONE(unmap, MAPPED) ON_ONE(protect, MAPPED) ON_ONE(grow, PRIVATE)
ON_ONE(write_pages, MAPPED) ON_ONE(read_pages, ANY) ON_ONE(through_kernel, MAPPED)
ON_ONE(dont_need, MAPPED) ON_ONE(free_lazily, PRIVATE) ON_ONE(remove_shared, MAPPED)
ON_ONE(wipe_on_fork, PRIVATE) ON_ONE(dont_fork, MAPPED) ON_ONE(lock, MAPPED)
ON_TWO(move, MAPPED, EMPTY) ON_TWO(move_and_keep, PRIVATE, EMPTY) ON_TWO(move_over, MAPPED, MAPPED) ON_TWO(move_behind, MAPPED, MAPPED)

static bool do_fork(void) {
	// A fork is dear, and matters most while memory loads.
	if (!hurrying() && !one_in(4)) return false;
	fork_and_check(0);
	return true;
}

static void set_lock_budget(void) {
	struct rlimit limit;
	MUST(getrlimit(RLIMIT_MEMLOCK, &limit) == 0);
	lockable_pages = (limit.rlim_cur < 1 << 20 ? limit.rlim_cur : 1 << 20) / bytes(1);
}

static void begin(const char *unused) {
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	(void)unused;
	pthread_once(&once, set_lock_budget);
	MUST(pipe2(relay, O_CLOEXEC) == 0);
	for (int i = 0; i < REGIONS / 5; i++) do_map_new();
}

struct trade memory_trade = {begin, audit_regions, (struct operation[]){
	{"mmap", 14, do_map_new}, {"mmap over", 2, do_map_over}, {"munmap", 20, do_unmap}, {"mprotect", 8, do_protect},
	{"write memory", 30, do_write_pages}, {"read memory", 20, do_read_pages}, {"copy through a pipe", 8, do_through_kernel},
	{"mremap grow", 6, do_grow}, {"mremap", 10, do_move}, {"mremap DONTUNMAP", 3, do_move_and_keep}, {"mremap over", 5, do_move_over},
	{"mremap behind another thread", 12, do_move_behind},
	{"MADV_DONTNEED", 5, do_dont_need}, {"MADV_FREE", 4, do_free_lazily}, {"MADV_REMOVE", 16, do_remove_shared},
	{"MADV_WIPEONFORK", 4, do_wipe_on_fork}, {"MADV_DONTFORK", 4, do_dont_fork}, {"mlock", 5, do_lock}, {"fork at once", 2, do_fork}, {0},
}};
