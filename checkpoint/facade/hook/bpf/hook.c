//go:build ignore

// The program that runs when any system call on the node returns. `make generate-bpf` compiles it.

#include "listings.h"
#include "times.h"

// The kernel lets only a program under a licence that is compatible with its own use these helpers.
char hook_license[] SEC("license") = "Dual MIT/GPL";

// source_sum lets a test tell that the object is current.
const volatile char source_sum[] = SOURCE_SUM;

// The loader sets these for its architecture. A call that it lacks is -1.
const volatile struct {
	__s32 stat, lstat, fstat, fstatat, statx, getdents64, lseek, read, pread64, clock_gettime, getrusage, times;
} numbers;

// SHORTEST_STAT is less than any line of /proc/PID/stat has up to its start time. /proc gives a page at most.
enum { SHORTEST_STAT = 40, LONGEST_TEXT = 4096 };

static __always_inline int is_amd64(void)
{
	return bpf_core_field_exists(((struct pt_regs___amd64 *)0)->orig_ax);
}

static __always_inline int concerns(int number, long result)
{
	if (number == numbers.read || number == numbers.pread64)
		return result > SHORTEST_STAT && result <= LONGEST_TEXT;
	if (result != 0)
		return result > 0 && (number == numbers.getdents64 || number == numbers.times);
	return number == numbers.stat || number == numbers.lstat || number == numbers.fstat || number == numbers.fstatat || number == numbers.statx ||
	       number == numbers.lseek || number == numbers.clock_gettime || number == numbers.getrusage;
}

// read_arguments fails for a call of a 32-bit program, whose numbers mean other calls.
static __always_inline int read_arguments(struct call *call, void *registers)
{
	const int ts_compat = 2, aarch32 = 0x10;
	struct pt_regs___amd64 *amd64 = registers;
	struct pt_regs___arm64 *arm64 = registers;
	__u64 *to = call->argument;
	if (is_amd64()) {
		to[0] = amd64->di, to[1] = amd64->si, to[2] = amd64->dx, to[3] = amd64->r10, to[4] = amd64->r8;
		return !(bpf_get_current_task_btf()->thread_info.status & ts_compat);
	}
	to[0] = arm64->orig_x0, to[1] = arm64->regs[1], to[2] = arm64->regs[2], to[3] = arm64->regs[3], to[4] = arm64->regs[4];
	return !(arm64->pstate & aarch32);
}

SEC("tp_btf/sys_exit")
int drover_facade(__u64 *context)
{
	void *registers = (void *)context[0];
	int number = is_amd64() ? ((struct pt_regs___amd64 *)registers)->orig_ax : ((struct pt_regs___arm64 *)registers)->syscallno;
	if (number < 0 || !concerns(number, context[1]))
		return 0;
	__u64 pod = own_pod();
	struct call call = {.table = bpf_map_lookup_elem(&tables, &pod), .result = context[1]};
	if (!call.table || !read_arguments(&call, registers) || inner_id_of(bpf_get_current_task_btf()).space == node_space)
		return 0;

	if (number == numbers.read || number == numbers.pread64) {
		after_read(&call, number == numbers.pread64);
		after_read_of_locks(&call);
	} else if (number == numbers.fstatat)
		after_stat(&call, call.argument[2]);
	else if (number == numbers.statx)
		after_statx(&call, call.argument[4]);
	else if (number == numbers.getdents64)
		after_getdents(&call);
	else if (number == numbers.clock_gettime)
		after_clock_gettime(&call);
	else if (number == numbers.getrusage)
		after_getrusage(&call);
	else if (number == numbers.times)
		after_times(&call);
	else if (number != numbers.lseek)
		after_stat(&call, call.argument[1]);
	else if (call.argument[2] == 0) // SEEK_SET
		after_rewind(&call);
	if (hand_in() && !wait_later())
		wait_or_stop();
	return 0;
}
