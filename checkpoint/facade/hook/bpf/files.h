// Device and inode numbers.
#pragma once

#include "memory.h"

#define MINOR_BITS 20
#define MINOR_MASK ((1 << MINOR_BITS) - 1)

struct identity { __u64 device, inode; };

// shown reports whether it has changed the identity, whose device is numbered as inside the kernel.
static __always_inline int shown(void *table, struct identity *id)
{
	struct value *device = find(table, DEVICE, id->device, 0, 0);
	if (device)
		id->device = device->word[0];
	struct value *file = find(table, INODE, id->device, id->inode, 0);
	if (file)
		*id = (struct identity){file->word[0], file->word[1]};
	return device != NULL || file != NULL;
}

static __always_inline void after_stat(struct call *call, __u64 stat)
{
	__u64 device = get(stat, 8);
	struct identity id = {(device & 0xfff00) << 12 | (device & 0xff) | (device >> 12 & 0xfff00), get(stat + 8, 8)};
	if (device == UNREADABLE || id.inode == UNREADABLE || !shown(call->table, &id))
		return;
	__u64 minor = id.device & MINOR_MASK;
	put(stat, (minor & 0xff) | id.device >> MINOR_BITS << 8 | (minor & ~0xff) << 12, 8);
	put(stat + 8, id.inode, 8);
}

static __always_inline void after_statx(struct call *call, __u64 statx)
{
	const __u64 inode_at = statx + 32, device_at = statx + 136;
	__u64 device = get(device_at, 8);
	struct identity id = {(device & 0xfff) << MINOR_BITS | device >> 32, get(inode_at, 8)};
	if (device == UNREADABLE || id.inode == UNREADABLE || !shown(call->table, &id))
		return;
	put(device_at, id.device >> MINOR_BITS | (id.device & MINOR_MASK) << 32, 8);
	put(inode_at, id.inode, 8);
}

// The clerk takes the texts that name locked files by device and inode.
static __always_inline void after_read_of_locks(struct call *call)
{
	struct file *file = file_of(call->argument[0]);
	struct request *request = own_request();
	if (request && (name_in_proc(file, 0) == NAMED("locks") || name_in_proc(file, 1) == NAMED("fdinfo")))
		request->batch = (struct batch){call->argument[1], call->argument[1] + call->result, .is_text = 1};
}
