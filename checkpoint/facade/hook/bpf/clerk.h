// Requests to the pod's clerk: two threads of its shim, each on a CPU of its own.
//
// The caller must not return to its program before the clerk has written, and the hook must not sleep. On
// kernels whose tracepoints may sleep, it leaves the wait to task work, which can give up the CPU. On others it spins, and if that takes
// too long or keeps both threads from their CPUs, it stops the process, which the clerk then continues.
#pragma once

#include "table.h"

#define PATIENCE_NS 20000000
#define SIGKILL 9
#define SIGSTOP 19
#define DEEPEST_NODE 4
#define MAX_EDITS 24
#define MAX_CPUS 8192
#define MAX_WAITS 4096
#define RING_BYTES (1 << 20)

// Package hook has the same layouts, and says what they mean.
struct edit { __u64 address, value, length; };
struct batch { __u64 at, end, folder; __u32 device, tag, fd, is_text; };
struct request {
	__u32 thread, stopping, edit_count, unused;
	struct batch batch;
	struct edit edits[MAX_EDITS];
};

// The words of CLERK.
enum { FIRST_CPU, SECOND_CPU };

struct ring {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, RING_BYTES);
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);
	__uint(max_entries, MAX_PODS);
	__type(key, __u64);
	__array(values, struct ring);
} rings SEC(".maps");

// owners holds the pid of each pod's shim. Only shims read it.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, MAX_PODS);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, __u64);
	__type(value, __u32);
} owners SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct request);
} drafts SEC(".maps");

__u32 spinning[MAX_CPUS];

static __always_inline struct request *own_request(void)
{
	__u32 only = 0;
	return bpf_map_lookup_elem(&drafts, &only);
}

static __always_inline __u32 *spin_flag(__u64 cpu)
{
	asm volatile("" : "+r"(cpu));
	return &spinning[cpu & (MAX_CPUS - 1)];
}

static __always_inline __u32 thread_on_node(void)
{
	struct pid *pid = bpf_get_current_task_btf()->thread_pid;
	for (unsigned int level = 0; level < DEEPEST_NODE; level++) {
		struct inner_id seen = id_at(pid, level);
		if (seen.space == node_space)
			return seen.id;
	}
	return 0;
}

struct wait { __u64 pod, served_at, deadline; __u32 served; };

static __always_inline int begin_wait(struct wait *w)
{
	w->pod = own_pod();
	void *ring = bpf_map_lookup_elem(&rings, &w->pod);
	w->served_at = ring ? bpf_ringbuf_query(ring, BPF_RB_PROD_POS) : 0;
	return ring != NULL;
}

static __always_inline int is_served(struct wait *w)
{
	void *ring = bpf_map_lookup_elem(&rings, &w->pod);
	return w->served = !ring || bpf_ringbuf_query(ring, BPF_RB_CONS_POS) >= w->served_at;
}

static __always_inline int is_pending(int signal)
{
	struct task_struct *task = bpf_get_current_task_btf();
	return (BPF_CORE_READ(task, pending.signal.sig[0]) & 1 << (signal - 1)) != 0;
}

struct bpf_task_work { __u64 opaque; } __attribute__((aligned(8)));
struct slot { struct bpf_task_work work; };

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_WAITS);
	__type(key, __u32);
	__type(value, struct slot);
} slots SEC(".maps");

__u32 next_slot;

extern int bpf_task_work_schedule_resume(struct task_struct *, struct bpf_task_work *, void *map,
					 int (*)(struct bpf_map *, void *, void *)) __ksym __weak;

// Reading a task's memory is the one thing at hand that lets the scheduler in.
TURN(yield_turn, struct wait *w)
{
	if (is_served(w) || is_pending(SIGKILL))
		return w->served = STOP;
	struct task_struct *task = bpf_get_current_task_btf();
	char byte;
	bpf_copy_from_user_task(&byte, 1, (void *)BPF_CORE_READ(task, mm, start_stack), task, 0);
	return GO_ON;
}

TURN(yield_turns, struct wait *outer)
{
	struct wait w = {outer->pod, outer->served_at};
	REPEAT(yield_turn, &w);
	return w.served ? STOP : GO_ON;
}

static int wait_yielding(struct bpf_map *map, void *key, void *value)
{
	struct wait w = {};
	if (begin_wait(&w))
		REPEAT(yield_turns, &w);
	return 0;
}

// The work is added by an interrupt, which must have come before the call returns.
TURN(await_work, struct wait *w)
{
	struct task_struct *task = bpf_get_current_task_btf();
	return (w->served = BPF_CORE_READ(task, task_works) != (void *)w->served_at) ? STOP : GO_ON;
}

TURN(try_slot, struct wait *w)
{
	__u32 index = next_slot++ % MAX_WAITS;
	struct slot *slot = bpf_map_lookup_elem(&slots, &index);
	w->served = slot && !bpf_task_work_schedule_resume(bpf_get_current_task_btf(), &slot->work, &slots, wait_yielding);
	return w->served || *turn >= MAX_WAITS ? STOP : GO_ON;
}

// may_yield is false where the kernel lacks that, and in a test.
const volatile __u8 may_yield;

static __always_inline int wait_later(void)
{
	if (!may_yield)
		return 0;
	struct task_struct *task = bpf_get_current_task_btf();
	struct wait w = {.served_at = (__u64)BPF_CORE_READ(task, task_works)};
	REPEAT(try_slot, &w);
	if (w.served)
		REPEAT(await_work, &w);
	return w.served;
}

TURN(spin_turn, struct wait *w)
{
	return is_served(w) || bpf_ktime_get_ns() > w->deadline ? STOP : GO_ON;
}

// clerk_has_a_cpu reports whether one of its threads can run while this CPU spins.
static __always_inline int clerk_has_a_cpu(void *table)
{
	struct value *clerk = table ? find(table, CLERK, 0, 0, 0) : NULL;
	__u64 own = bpf_get_smp_processor_id();
	for (int i = FIRST_CPU; clerk && i <= SECOND_CPU; i++)
		if (clerk->word[i] != own && !*spin_flag(clerk->word[i]))
			return 1;
	return 0;
}

static __always_inline int wait_now(void)
{
	struct wait w = {};
	begin_wait(&w);
	__u32 *own_flag = spin_flag(bpf_get_smp_processor_id());
	__sync_lock_test_and_set(own_flag, 1);
	if (clerk_has_a_cpu(bpf_map_lookup_elem(&tables, &w.pod)))
		w.deadline = bpf_ktime_get_ns() + PATIENCE_NS;
	for (int i = 0; i < 8; i++)
		REPEAT(spin_turn, &w);
	*own_flag = 0;
	return w.served;
}

TURN(stop_turn, struct wait *w)
{
	if (is_pending(SIGSTOP))
		return STOP;
	bpf_send_signal_thread(SIGSTOP);
	return GO_ON;
}

// hand_in sends this CPU's request, and reports whether there was one.
__noinline int hand_in(void)
{
	struct request *request = own_request();
	if (!request || (!request->edit_count && !request->batch.end))
		return 0;
	__u64 pod = own_pod();
	void *ring = bpf_map_lookup_elem(&rings, &pod);
	request->thread = thread_on_node(), request->stopping = 0;
	// A part of the ring is kept for those who ask to be continued.
	int sent = ring && bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) < RING_BYTES / 4 * 3 &&
		   !bpf_ringbuf_output(ring, request, sizeof *request, BPF_RB_FORCE_WAKEUP);
	request->edit_count = request->batch.end = 0;
	return sent;
}

// wait_or_stop returns when the request has been served, or the program cannot go on before that.
__noinline int wait_or_stop(void)
{
	struct request *request = own_request();
	struct wait w = {own_pod()};
	void *ring = bpf_map_lookup_elem(&rings, &w.pod);
	if (!request || !ring || wait_now())
		return 0;
	REPEAT(stop_turn, &w);
	request->stopping = 1;
	bpf_ringbuf_output(ring, request, sizeof *request, BPF_RB_FORCE_WAKEUP);
	return 0;
}
