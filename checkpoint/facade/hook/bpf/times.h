// Start times and CPU clocks.
#pragma once

#include "memory.h"

#define SECOND 1000000000ULL
#define TICK 10000000ULL

// The words of a SPACE, and of a THREAD or PROCESS.
enum { RESTORED_AT, BOOT_OFFSET };
enum { USER, SYSTEM, STARTED, CHILDREN_USER = 2, CHILDREN_SYSTEM };

// past_of returns what is known of a task from before its restore. A later one may have its ID.
static __always_inline struct value *past_of(void *table, enum kind kind, struct task_struct *task)
{
	if (kind == PROCESS)
		task = BPF_CORE_READ(task, group_leader);
	struct inner_id own = inner_id_of(task);
	struct value *space = find(table, SPACE, own.space, 0, 0);
	if (!space || BPF_CORE_READ(task, start_boottime) > space->word[RESTORED_AT])
		return NULL;
	return find(table, kind, own.space, own.id, 0);
}

// advance adds to a timespec or a timeval, whose fraction counts that unit.
__noinline int advance(__u64 time, __u64 nanoseconds, __u64 unit)
{
	__u64 seconds = get(time, 8), fraction = get(time + 8, 8);
	if (seconds == UNREADABLE || fraction == UNREADABLE)
		return 0;
	nanoseconds += fraction * unit;
	put(time, seconds + nanoseconds / SECOND, 8);
	return put(time + 8, nanoseconds % SECOND / unit, 8);
}

enum { PROCESS_CLOCK = 2, THREAD_CLOCK };

// A negative clock is the complement of an ID, above three bits that say which of its clocks.
enum { WHICH_BITS = 3, USER_ONLY = 1, OF_A_DEVICE = 3, OF_A_THREAD = 4 };

static __always_inline void after_clock_gettime(struct call *call)
{
	struct task_struct *task = bpf_get_current_task_btf();
	int clock = call->argument[0];
	if (clock >= 0 ? clock != PROCESS_CLOCK && clock != THREAD_CLOCK : (clock & WHICH_BITS) == OF_A_DEVICE)
		return;
	enum kind kind = clock == THREAD_CLOCK || (clock < 0 && clock & OF_A_THREAD) ? THREAD : PROCESS;
	__u32 other = clock < 0 ? ~(clock >> 3) : 0;
	__u32 space = inner_id_of(task).space;
	if (!find(call->table, SPACE, space, 0, 0))
		return;
	struct value *past = other ? find(call->table, kind, space, other, 0) : past_of(call->table, kind, task);
	if (past)
		advance(call->argument[1], past->word[USER] + (clock < 0 && (clock & WHICH_BITS) == USER_ONLY ? 0 : past->word[SYSTEM]), 1);
}

enum { USAGE_OF_CHILDREN = -1, USAGE_OF_THREAD = 1 };

static __always_inline void after_getrusage(struct call *call)
{
	int who = call->argument[0];
	struct value *past = past_of(call->table, who == USAGE_OF_THREAD ? THREAD : PROCESS, bpf_get_current_task_btf());
	if (!past)
		return;
	advance(call->argument[1], who == USAGE_OF_CHILDREN ? past->word[CHILDREN_USER] : past->word[USER], 1000);
	advance(call->argument[1] + 16, who == USAGE_OF_CHILDREN ? past->word[CHILDREN_SYSTEM] : past->word[SYSTEM], 1000);
}

static __always_inline void after_times(struct call *call)
{
	struct value *past = past_of(call->table, PROCESS, bpf_get_current_task_btf());
	if (!past || !call->argument[0])
		return;
	for (int i = 0; i < 4; i++) {
		__u64 at = call->argument[0] + 8 * i, ticks = get(at, 8);
		if (ticks != UNREADABLE)
			put(at, ticks + past->word[i] / TICK, 8);
	}
}

// In /proc/PID/stat the start time follows the 20th space after the name.
#define SPACES_BEFORE_START 20

struct line { __u64 at, end, field, ticks; __u32 spaces; };

TURN(find_start_time, struct line *l)
{
	if (l->at >= l->end)
		return STOP;
	char c = get(l->at, 1);
	if (c == ')')
		l->spaces = opaque_zero;
	else if (c == ' ' && ++l->spaces == SPACES_BEFORE_START)
		l->field = l->at;
	else if (l->spaces > SPACES_BEFORE_START)
		return STOP;
	l->at++;
	return GO_ON;
}

// The line keeps its length, so spare digits go to the field before, which is always 0.
TURN(write_start_time, struct line *l)
{
	char c = '0' + l->ticks % 10;
	if (*turn && !l->ticks && !l->spaces)
		l->spaces = c = ' ';
	put(--l->at, c, 1);
	l->ticks /= 10;
	return l->at > l->field ? GO_ON : STOP;
}

// task_behind returns the task of which a file is the stat, or NULL.
static __always_inline struct task_struct *task_behind(struct file *file)
{
	if (name_in_proc(file, 0) != NAMED("stat"))
		return NULL;
	struct inode *inode = BPF_CORE_READ(file, f_inode);
	struct proc_inode *whole = (void *)inode - OFFSET_OF(proc_inode, vfs_inode);
	struct pid *pid = BPF_CORE_READ(whole, pid);
	void *link = BPF_CORE_READ(pid, tasks[0].first);
	return link ? link - OFFSET_OF(task_struct, pid_links) : NULL;
}

// A task that began after the restore is shown the sum of two whole numbers of ticks, where the kernel
// would add nanoseconds first. That is at most one less, and the next move can tell it from outside.
static __always_inline void after_read(struct call *call, int has_offset)
{
	struct file *file = file_of(call->argument[0]);
	struct task_struct *task = task_behind(file);
	if (!task || (has_offset ? call->argument[3] != 0 : BPF_CORE_READ(file, f_pos) != call->result))
		return;
	struct value *past = past_of(call->table, THREAD, task), *space = find(call->table, SPACE, inner_id_of(task).space, 0, 0);
	if (!space)
		return;
	struct line l = {call->argument[1], call->argument[1] + call->result, opaque_zero, .spaces = opaque_zero};
	l.ticks = past ? past->word[STARTED] : BPF_CORE_READ(task, start_boottime) / TICK + space->word[BOOT_OFFSET];
	REPEAT(find_start_time, &l);
	if (l.spaces <= SPACES_BEFORE_START)
		return;
	l.spaces = opaque_zero;
	REPEAT(write_start_time, &l);
}
