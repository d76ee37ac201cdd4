// Requests to the pod's clerk: two threads of its shim, each on a CPU of its own.
//
// The caller must not return to its program before the clerk has written, and the hook cannot sleep. So it
// spins, which nobody can notice. Where that would keep both threads from their CPUs, it gives the caller a
// SIGSTOP instead and makes way. The clerk has the higher priority, and its SIGCONT takes that signal back
// before the caller has acted on it. If the clerk is late, the process stops for that long.
#pragma once

#include "table.h"

#define PATIENCE_NS 20000000
#define SIGSTOP 19
#define DEEPEST_NODE 4
#define MAX_EDITS 24
#define MAX_CPUS 8192
#define RING_BYTES (1 << 17)

// Package hook has the same layouts, and says what they mean.
struct edit { __u64 address, value, length; };
struct batch { __u64 at, end, folder; __u32 device, tag, fd, unused; };
struct request {
	__u32 thread, process, stopping, edit_count;
	struct batch batch;
	struct edit edits[MAX_EDITS];
};

// The words of CLERK.
enum { FIRST_CPU, SECOND_CPU, CONTINUING };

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

struct wait { __u64 pod, served_at, deadline; __u32 signalled, over; };

TURN(wait_turn, struct wait *w)
{
	void *ring = bpf_map_lookup_elem(&rings, &w->pod), *table = bpf_map_lookup_elem(&tables, &w->pod);
	struct value *clerk = table ? find(table, CLERK, 0, 0, 0) : NULL;
	if (!ring || !clerk || (!w->signalled && bpf_ringbuf_query(ring, BPF_RB_CONS_POS) >= w->served_at))
		return w->over = STOP;
	// A SIGCONT that is on its way for another thread would take this one's signal back too.
	if (bpf_ktime_get_ns() < w->deadline || clerk->word[CONTINUING])
		return GO_ON;
	struct task_struct *task = bpf_get_current_task_btf();
	if (w->signalled && BPF_CORE_READ(task, pending.signal.sig[0]) & 1 << (SIGSTOP - 1))
		return w->over = STOP;
	bpf_send_signal_thread(SIGSTOP);
	w->signalled = 1;
	return GO_ON;
}

// hand_in sends this CPU's request, unless that is empty.
__noinline int hand_in(void)
{
	struct request *request = own_request();
	if (!request || (!request->edit_count && !request->batch.end))
		return 0;
	struct wait w = {own_pod()};
	void *ring = bpf_map_lookup_elem(&rings, &w.pod), *table = bpf_map_lookup_elem(&tables, &w.pod);
	struct value *clerk = table ? find(table, CLERK, 0, 0, 0) : NULL;
	request->thread = thread_on_node(), request->process = bpf_get_current_pid_tgid() >> 32, request->stopping = 0;
	// Half of the ring is kept for those who ask to be continued.
	int sent = ring && clerk && bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) < RING_BYTES / 2 &&
		   !bpf_ringbuf_output(ring, request, sizeof *request, BPF_RB_FORCE_WAKEUP);
	request->edit_count = request->batch.end = 0;
	if (!sent || !ring || !clerk)
		return 0;

	w.served_at = bpf_ringbuf_query(ring, BPF_RB_PROD_POS);
	__u32 *own_flag = spin_flag(bpf_get_smp_processor_id());
	__sync_lock_test_and_set(own_flag, 1);
	if (!*spin_flag(clerk->word[FIRST_CPU]) || !*spin_flag(clerk->word[SECOND_CPU]))
		w.deadline = bpf_ktime_get_ns() + PATIENCE_NS;
	for (int i = 0; i < 16 && !w.over; i++)
		REPEAT(wait_turn, &w);
	*own_flag = 0;
	if ((request->stopping = w.signalled))
		bpf_ringbuf_output(ring, request, sizeof *request, BPF_RB_FORCE_WAKEUP);
	return 0;
}
