// The entries of a folder, above all of one that was being listed at a move.
#pragma once

#include "files.h"

// struct linux_dirent64.
enum { LENGTH_AT = 16, TYPE_AT = 18, NAME_AT = 19, LONGEST_RECORD = 0xfff8 };

struct walk { __u64 pod, at, end, device; };

TURN(next_entry, struct walk *w)
{
	void *table = bpf_map_lookup_elem(&tables, &w->pod);
	if (!table || w->at >= w->end)
		return STOP;
	__u64 length = get(w->at + LENGTH_AT, 2), inode = get(w->at, 8);
	struct identity id = {w->device, inode};
	if (length <= NAME_AT || length == UNREADABLE || (shown(table, &id) && id.inode != inode && !put(w->at, id.inode, 8)))
		return STOP;
	w->at += length;
	return GO_ON;
}

struct hashing { __u64 at, end, sum; };

// NameHash in package hook gives the same.
TURN(hash_byte, struct hashing *h)
{
	const __u64 fnv_prime = 0x100000001b3;
	__u8 byte = get(h->at, 1);
	if (!byte || ++h->at > h->end)
		return STOP;
	h->sum = (h->sum ^ byte) * fnv_prime;
	return GO_ON;
}

__noinline __u64 name_hash(__u64 record, __u64 length)
{
	const __u64 fnv_offset = 0xcbf29ce484222325;
	struct hashing h = {record + NAME_AT, record + length, fnv_offset + opaque_zero};
	REPEAT(hash_byte, &h);
	return h.sum;
}

struct copy { __u64 to, from, end; };

TURN(copy_word, struct copy *c)
{
	if (c->from >= c->end)
		return STOP;
	put_surely(c->to, get(c->from, 8), 8);
	c->to += 8, c->from += 8;
	return GO_ON;
}

__noinline int copy_record(__u64 to, __u64 from, __u64 length)
{
	struct copy c = {to, from, from + length};
	REPEAT(copy_word, &c);
	return 0;
}

// kept is the last record that the program is to see. It is a filler until a shown entry has taken its place.
struct sieve { __u64 pod, at, end, folder, kept; __u32 tag, is_filler; };

// A record is hidden by lengthening the one before.
TURN(sift_entry, struct sieve *s)
{
	const __u64 dot_folder = '.' << 8 | 4;
	void *table = bpf_map_lookup_elem(&tables, &s->pod);
	if (!table || s->at >= s->end)
		return STOP;
	__u64 length = get(s->at + LENGTH_AT, 2);
	if (length <= NAME_AT || length == UNREADABLE)
		return STOP;
	int is_shown = find(table, ENTRY, s->tag, s->folder, name_hash(s->at, length)) != NULL;
	int in_reach = s->at + length - s->kept <= LONGEST_RECORD;
	if (is_shown && in_reach && s->is_filler)
		copy_record(s->kept, s->at, length);
	else if (is_shown || !in_reach)
		s->kept = s->at;
	if (is_shown) {
		s->is_filler = opaque_zero;
	} else if (!in_reach) {
		put_surely(s->at, 0, 8);
		put_surely(s->at + TYPE_AT, dot_folder, 3);
		s->is_filler = !opaque_zero;
	}
	s->at += length;
	put_surely(s->kept + LENGTH_AT, s->at - s->kept, 2);
	return GO_ON;
}

// The clerk takes a batch that is to be filtered, since it can also skip what would make a batch without any entry.
// Where the caller would have to be stopped for that, the batch is filtered here. The clerk also takes what is left of any other.
static __always_inline void after_getdents(struct call *call)
{
	struct file *file = file_of(call->argument[0]);
	struct walk w = {own_pod(), call->argument[1], call->argument[1] + call->result, BPF_CORE_READ(file, f_inode, i_sb, s_dev)};
	__u64 folder = BPF_CORE_READ(file, f_inode, i_ino);
	__u32 tag = signal_of(file);
	if (tag && !find(call->table, LISTING, tag, folder, 0))
		tag = 0;
	if (tag && may_write && !may_yield && !clerk_has_a_cpu(call->table)) {
		struct sieve s = {w.pod, w.at, w.end, folder, opaque_zero, tag, opaque_zero};
		REPEAT(sift_entry, &s);
		tag = 0;
	}
	if (!tag)
		REPEAT(next_entry, &w);
	struct request *request = own_request();
	if (request && w.at < w.end)
		request->batch = (struct batch){w.at, w.end, folder, w.device, tag, call->argument[0]};
}

// A listing that is begun again is an ordinary one.
static __always_inline void after_rewind(struct call *call)
{
	struct file *file = file_of(call->argument[0]);
	struct key listing = {LISTING, signal_of(file), BPF_CORE_READ(file, f_inode, i_ino)};
	if (listing.scope)
		bpf_map_delete_elem(call->table, &listing);
}
