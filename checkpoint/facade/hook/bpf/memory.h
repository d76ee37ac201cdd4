// Reads and writes of the caller's memory.
//
// A locked-down kernel lets no eBPF program write to a process, and no kernel lets this one take a page
// fault. Then the write goes into a request to the pod's shim, for which the caller waits; see clerk.h.
#pragma once

#include "clerk.h"

#define UNREADABLE (~0ULL)

// may_write is false on a locked-down kernel.
const volatile __u8 may_write;

static __always_inline __u32 up_to_8(__u32 length)
{
	return ((length - 1) & 7) + 1;
}

// put writes up to 8 bytes, by the time that the call returns. It fails if the request is full.
__noinline int put(__u64 address, __u64 value, __u32 length)
{
	if (may_write && length && !bpf_probe_write_user((void *)address, &value, up_to_8(length)))
		return 1;
	struct request *request = own_request();
	if (!request)
		return 0;
	__u64 count = request->edit_count;
	if (count >= MAX_EDITS)
		return 0;
	request->edits[count] = (struct edit){address, value, length};
	request->edit_count++;
	return 1;
}

// put_surely waits for the clerk if the request is full.
__noinline int put_surely(__u64 address, __u64 value, __u32 length)
{
	if (put(address, value, length))
		return 1;
	if (hand_in())
		wait_or_stop();
	return put(address, value, length);
}

// get returns up to 8 bytes, or UNREADABLE.
__noinline __u64 get(__u64 address, __u32 length)
{
	__u64 value = 0;
	if (!bpf_probe_read_user(&value, up_to_8(length), (void *)address))
		return value;
	put(address, 0, 0);
	put(address + length - 1, 0, 0);
	if (hand_in())
		wait_or_stop();
	return bpf_probe_read_user(&value, up_to_8(length), (void *)address) ? UNREADABLE : value;
}
