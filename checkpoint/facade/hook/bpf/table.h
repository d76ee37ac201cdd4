// A pod's table. Table in package hook has the same layout, and says what each kind holds.
#pragma once

#include "kernel.h"

enum kind { DEVICE = 1, INODE, LISTING, ENTRY, SPACE, THREAD, PROCESS, CLERK };

struct key { __u32 kind, scope; __u64 first, second; };
struct value { __u64 word[4]; };

#define MAX_PODS 4096

struct table {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__uint(key_size, sizeof(struct key));
	__uint(value_size, sizeof(struct value));
};

// Pods are known by the cookie of their network namespace, which the kernel never gives out again.
struct {
	__uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);
	__uint(max_entries, MAX_PODS);
	__type(key, __u64);
	__array(values, struct table);
} tables SEC(".maps");

// node_space is the node's own PID namespace. What runs there is told the truth, also inside a pod's network.
const volatile __u32 node_space;

static __always_inline __u64 own_pod(void)
{
	return bpf_get_current_task_btf()->nsproxy->net_ns->net_cookie;
}

// A system call that has returned in a moved pod.
struct call {
	void *table;
	__u64 argument[5];
	long result;
};

static __always_inline struct value *find(void *table, enum kind kind, __u32 scope, __u64 first, __u64 second)
{
	struct key key = {kind, scope, first, second};
	return bpf_map_lookup_elem(table, &key);
}

// A loop is a walk over this array, since bpf_loop needs Linux 5.17.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1 << 16);
	__type(key, __u32);
	__type(value, __u8);
} turns SEC(".maps");

// opaque_zero starts a loop's counters. The verifier would follow one that it knows through every value.
volatile __u32 opaque_zero;

enum { GO_ON, STOP };

#define TURN(name, state) static long name(void *map, __u32 *turn, void *unused, state)
#define REPEAT(name, state) bpf_for_each_map_elem(&turns, name, state, 0)
