// The kernel's types, as far as the hook reads them. The loader finds each field in the running kernel's BTF.
#pragma once

#include <linux/bpf.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct pt_regs___amd64 { unsigned long orig_ax, di, si, dx, r10, r8; };
struct pt_regs___arm64 { __u64 regs[31], pstate, orig_x0; __s32 syscallno; };
struct thread_info { __u32 status; };
struct hlist_node { struct hlist_node *next; };
struct hlist_head { struct hlist_node *first; };
struct ns_common { unsigned int inum; };
struct pid_namespace { struct ns_common ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { unsigned int level; struct hlist_head tasks[1]; struct upid numbers[1]; };
struct net { __u64 net_cookie; };
struct nsproxy { struct net *net_ns; };
struct super_block { __u32 s_dev; unsigned long s_magic; };
struct inode { unsigned long i_ino; struct super_block *i_sb; };
struct proc_inode { struct pid *pid; struct inode vfs_inode; };
struct qstr { const unsigned char *name; };
struct dentry { struct qstr d_name; struct dentry *d_parent; };
struct path { struct dentry *dentry; };
struct fown_struct { int signum; };
struct file { struct path f_path; struct inode *f_inode; long long f_pos; struct fown_struct *f_owner; };
struct file___before_6_12 { struct fown_struct f_owner; };
struct fdtable { unsigned int max_fds; struct file **fd; };
struct files_struct { struct fdtable *fdt; };
typedef struct { unsigned long sig[1]; } sigset_t;
struct sigpending { sigset_t signal; };
struct mm_struct { unsigned long start_stack; };
struct callback_head { struct callback_head *next; };
struct task_struct {
	struct thread_info thread_info;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	struct hlist_node pid_links[1];
	__u64 start_boottime;
	struct nsproxy *nsproxy;
	struct files_struct *files;
	struct sigpending pending;
	struct mm_struct *mm;
	struct callback_head *task_works;
};

#pragma clang attribute pop

struct bpf_map { int id; };

#define OFFSET_OF(type, field) __builtin_preserve_field_info(((struct type *)0)->field, BPF_FIELD_BYTE_OFFSET)

// A task's ID in one PID namespace, and that namespace's inode number.
struct inner_id { __u32 id, space; };

static __always_inline struct inner_id id_at(struct pid *pid, unsigned int level)
{
	struct upid *number = (void *)pid + OFFSET_OF(pid, numbers) + level * bpf_core_type_size(struct upid);
	return (struct inner_id){BPF_CORE_READ(number, nr), BPF_CORE_READ(number, ns, ns.inum)};
}

static __always_inline struct inner_id inner_id_of(struct task_struct *task)
{
	struct pid *pid = BPF_CORE_READ(task, thread_pid);
	return id_at(pid, BPF_CORE_READ(pid, level));
}

static __always_inline struct file *file_of(__u32 fd)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct fdtable *table = BPF_CORE_READ(task, files, fdt);
	struct file *file = NULL;
	if (fd < BPF_CORE_READ(table, max_fds))
		bpf_probe_read_kernel(&file, sizeof file, BPF_CORE_READ(table, fd) + fd);
	return file;
}

// name_in_proc returns the first 7 bytes of the name of a file in /proc, or of its folder. For any other file it is 0.
static __always_inline __u64 name_in_proc(struct file *file, int of_folder)
{
	const unsigned long proc_super_magic = 0x9fa0;
	if (BPF_CORE_READ(file, f_inode, i_sb, s_magic) != proc_super_magic)
		return 0;
	struct dentry *entry = BPF_CORE_READ(file, f_path.dentry);
	if (of_folder)
		entry = BPF_CORE_READ(entry, d_parent);
	__u64 name = 0;
	bpf_probe_read_kernel_str(&name, sizeof name, BPF_CORE_READ(entry, d_name.name));
	return name;
}

#define NAMED(text) (*(const __u64 *)(const char[8]){text})

// signal_of returns what F_SETSIG has set.
static __always_inline __u32 signal_of(struct file *file)
{
	struct file___before_6_12 *old = (void *)file;
	return bpf_core_field_exists(old->f_owner.signum) ? BPF_CORE_READ(old, f_owner.signum) : BPF_CORE_READ(file, f_owner, signum);
}
