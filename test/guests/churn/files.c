// Operations on the files of one folder.
#include "churn.h"
#include <limits.h>
#include <sys/file.h>
#include <sys/sysmacros.h>

enum { FILES = 10, NAMES = 20, MOST_BYTES = 200 << 10, CHUNK = 24 << 10, CLOSED = -1 };
enum lock { UNLOCKED, FLOCK, POSIX, DESCRIPTION };

// A file exists while it is open or has a name.
struct file {
	int fd;
	// device and inode are what fstat said when it was opened.
	dev_t device;
	ino_t inode;
	size_t size, position;
	enum lock lock;
	off_t locked_byte;
	unsigned char *mapped;
	// content is zeros from size on.
	unsigned char content[MOST_BYTES];
};

static _Thread_local struct file *files, *names[NAMES];
static _Thread_local const char *folder;

struct path { char text[PATH_MAX]; };

static struct path path_of(size_t name) {
	struct path path;
	snprintf(path.text, sizeof path.text, "%s/files/%zu/%zu", folder, name % 2, name);
	return path;
}
#define PATH(name) path_of(name).text

static size_t links(const struct file *f) {
	size_t count = 0;
	for (size_t name = 0; name < NAMES; name++) count += names[name] == f;
	return count;
}

static struct file *some_open_file(void) {
	struct file *f = &files[below(FILES)];
	return f->fd == CLOSED ? NULL : f;
}

static void check_status(const struct file *f, const struct stat *status, const char *how) {
	EXPECT((size_t)status->st_size == f->size && status->st_nlink == links(f), "%s: %ld bytes and %lu links, not %zu and %zu",
		how, status->st_size, (unsigned long)status->st_nlink, f->size, links(f));
	EXPECT(f->fd == CLOSED || (status->st_dev == f->device && status->st_ino == f->inode), "%s: device %#lx and inode %lu, but %#lx and %lu when it was opened",
		how, status->st_dev, status->st_ino, f->device, f->inode);
	for (const struct file *other = files; other < files + FILES; other++)
		EXPECT(other == f || other->fd == CLOSED || other->device != status->st_dev || other->inode != status->st_ino,
			"%s: two files have the inode %lu", how, other->inode);
}

static void check_content(const struct file *f, int fd, size_t from, size_t to) {
	unsigned char got[CHUNK];
	for (size_t at = from; at < to; at += CHUNK) {
		size_t want = f->size - at < CHUNK ? f->size - at : CHUNK;
		MUST(pread(fd, got, CHUNK, at) == (ssize_t)want);
		EXPECT(!memcmp(got, f->content + at, want), "the %zu bytes from %zu of a file with %zu links differ", want, at, links(f));
		EXPECT(!f->mapped || !memcmp(f->mapped + at, got, want), "a mapping differs from its file in the %zu bytes from %zu", want, at);
	}
}

static void check_name(size_t name) {
	struct stat status;
	struct statx extended;
	struct file *f = names[name];
	if (!f) {
		EXPECT(stat(PATH(name), &status) < 0 && errno == ENOENT, "%s exists", PATH(name));
		return;
	}
	MUST(stat(PATH(name), &status) == 0);
	check_status(f, &status, "stat");
	MUST(statx(AT_FDCWD, PATH(name), 0, STATX_BASIC_STATS, &extended) == 0);
	status.st_dev = makedev(extended.stx_dev_major, extended.stx_dev_minor);
	status.st_ino = extended.stx_ino;
	check_status(f, &status, "statx");
	// Closing any descriptor of the file would end this lock.
	if (f->lock == POSIX) return;
	int again = open(PATH(name), O_RDONLY | O_CLOEXEC);
	MUST(again >= 0 && fstat(again, &status) == 0);
	check_status(f, &status, "fstat of a second descriptor");
	check_content(f, again, 0, f->size);
	bool taken = flock(again, LOCK_EX | LOCK_NB) < 0;
	EXPECT(taken == (f->lock == FLOCK), "%s is %s by flock", PATH(name), taken ? "locked" : "no longer locked");
	MUST(flock(again, LOCK_UN) == 0 && close(again) == 0);
}

// The two kinds of range locks conflict with each other, even on one descriptor.
static void check_range_lock(const struct file *f, enum lock kind, int ask) {
	struct flock range = {.l_type = F_WRLCK};
	MUST(fcntl(f->fd, ask, &range) == 0);
	EXPECT(f->lock == kind ? range.l_type == F_WRLCK && range.l_start == f->locked_byte && range.l_len == 1 : range.l_type == F_UNLCK,
		"a file with lock %d has, of kind %d, type %d on %ld bytes from %ld", f->lock, kind, range.l_type, range.l_len, range.l_start);
}

static void check_open(const struct file *f) {
	struct stat status;
	MUST(fstat(f->fd, &status) == 0);
	check_status(f, &status, "fstat");
	MUST(lseek(f->fd, 0, SEEK_CUR) == (off_t)f->position);
	check_range_lock(f, POSIX, F_OFD_GETLK);
	check_range_lock(f, DESCRIPTION, F_GETLK);
}

static void set_lock(struct file *f, enum lock kind, bool on) {
	struct flock range = {.l_type = on ? F_WRLCK : F_UNLCK, .l_start = f->locked_byte, .l_len = 1};
	if (kind == FLOCK) MUST(flock(f->fd, on ? LOCK_EX | LOCK_NB : LOCK_UN) == 0);
	else if (kind != UNLOCKED) MUST(fcntl(f->fd, kind == POSIX ? F_SETLK : F_OFD_SETLK, &range) == 0);
	f->lock = on ? kind : UNLOCKED;
}

static bool open_file(void) {
	struct stat status;
	size_t name = below(NAMES);
	struct file *f = names[name];
	for (struct file *unused = files; !f && unused < files + FILES; unused++)
		if (unused->fd == CLOSED && !links(unused)) {
			memset(unused->content, 0, unused->size);
			unused->size = 0;
			f = unused;
		}
	if (!f || f->fd != CLOSED) return false;
	f->fd = open(PATH(name), O_RDWR | O_CLOEXEC | (names[name] ? 0 : O_CREAT | O_EXCL), 0600);
	MUST(f->fd >= 0 && fstat(f->fd, &status) == 0);
	names[name] = f;
	f->device = status.st_dev;
	f->inode = status.st_ino;
	f->position = 0;
	check_status(f, &status, "fstat after open");
	return true;
}

static bool close_file(void) {
	struct file *f = some_open_file();
	if (!f) return false;
	// A child that was just forked has the description too, and would keep its lock.
	set_lock(f, f->lock, false);
	if (f->mapped) MUST(munmap(f->mapped, MOST_BYTES) == 0);
	MUST(close(f->fd) == 0);
	f->fd = CLOSED;
	f->mapped = NULL;
	return true;
}

static bool write_file(void) {
	struct file *f = some_open_file();
	if (!f) return false;
	size_t size = 1 + below(one_in(2) ? 100 : CHUNK);
	if (f->position + size > MOST_BYTES || one_in(2)) MUST(lseek(f->fd, f->position = below(MOST_BYTES - size), SEEK_SET) >= 0);
	fill_bytes(f->content + f->position, size, draw(), 0);
	MUST(write(f->fd, f->content + f->position, size) == (ssize_t)size);
	f->position += size;
	if (f->size < f->position) f->size = f->position;
	return true;
}

static bool read_file(void) {
	struct file *f = some_open_file();
	if (!f || !f->size) return false;
	size_t at = below(f->size);
	check_content(f, f->fd, at, at + 1);
	return true;
}

static bool truncate_file(void) {
	struct file *f = some_open_file();
	if (!f) return false;
	size_t size = below(MOST_BYTES);
	MUST(ftruncate(f->fd, size) == 0);
	if (size < f->size) memset(f->content + size, 0, f->size - size);
	f->size = size;
	return true;
}

static bool punch_hole(void) {
	struct file *f = some_open_file();
	if (!f || !f->size) return false;
	size_t at = below(f->size), size = 1 + below(f->size - at);
	MUST(fallocate(f->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, size) == 0);
	memset(f->content + at, 0, size);
	return true;
}

static bool write_mapped(void) {
	struct file *f = some_open_file();
	if (!f || !f->size) return false;
	if (!f->mapped) MUST((f->mapped = mmap(NULL, MOST_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, f->fd, 0)) != MAP_FAILED);
	size_t at = below(f->size);
	f->mapped[at] = f->content[at] = draw();
	return true;
}

static bool lock_file(void) {
	struct file *f = some_open_file();
	if (!f) return false;
	check_open(f);
	set_lock(f, f->lock, false);
	f->locked_byte = below(MOST_BYTES);
	set_lock(f, below(DESCRIPTION + 1), true);
	return true;
}

static bool rename_file(void) {
	size_t from = below(NAMES), to = below(NAMES);
	if (!names[from] || names[from] == names[to]) return false;
	MUST(rename(PATH(from), PATH(to)) == 0);
	names[to] = names[from];
	names[from] = NULL;
	return true;
}

static bool link_file(void) {
	size_t from = below(NAMES), to = below(NAMES);
	if (!names[from] || names[to]) return false;
	MUST(link(PATH(from), PATH(to)) == 0);
	names[to] = names[from];
	return true;
}

static bool unlink_file(void) {
	size_t name = below(NAMES);
	if (!names[name]) return false;
	MUST(unlink(PATH(name)) == 0);
	names[name] = NULL;
	return true;
}

static bool stat_name(void) {
	check_name(below(NAMES));
	return true;
}

static bool stat_descriptor(void) {
	struct file *f = some_open_file();
	if (f) check_open(f);
	return f;
}

static void begin(const char *parent) {
	folder = parent;
	MUST((files = calloc(FILES, sizeof *files)));
	for (size_t i = 0; i < FILES; i++) files[i].fd = CLOSED;
	for (const char **name = (const char *[]){"files", "files/0", "files/1", NULL}; *name; name++) {
		struct path path;
		snprintf(path.text, sizeof path.text, "%s/%s", folder, *name);
		MUST(mkdir(path.text, 0700) == 0);
	}
}

static void audit(void) {
	for (size_t name = 0; name < NAMES; name++) check_name(name);
	for (struct file *f = files; f < files + FILES; f++)
		if (f->fd != CLOSED) {
			check_open(f);
			check_content(f, f->fd, 0, f->size);
		}
}

struct trade file_trade = {begin, audit, (struct operation[]){
	{"open", 12, open_file}, {"close", 3, close_file}, {"write", 16, write_file}, {"read", 10, read_file}, {"truncate", 3, truncate_file},
	{"punch a hole", 2, punch_hole}, {"write a mapped file", 8, write_mapped}, {"lock a file", 5, lock_file},
	{"rename", 4, rename_file}, {"link", 4, link_file}, {"unlink", 3, unlink_file}, {"stat", 12, stat_name}, {"fstat", 12, stat_descriptor}, {0},
}};
