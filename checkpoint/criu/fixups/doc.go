// Package fixups has every trick that is played on CRIU: the false files that it reads, and the changes to its
// images. The linter keeps such changes out of other packages. All were tested on CRIU 4.2.1 with runc 1.3.
// The self-test moves a pod on which each is played but those marked *, and fails if it comes out wrong.
//
//	Trick                Cause
//	Smaps.Abridge        A dump spends time on each resident page, and memory on each reserved one
//	Smaps.Omit           No option leaves out shared memory
//	Gate                 runc and CRIU take tens of milliseconds to start
//	MarkNetworkExternal  From outside the pod's network, a dump walks the node's conntrack table
//	Masks                Each empty tmpfs is packed and unpacked by a run of tar
//	LayYard              CRIU mounts the cgroups anew, which changes their options for the whole node
//	WithoutHugePages     A huge page beside a stack's top would hide missing pages from the pager
//	PrepareTerminals     /dev/tty is refused in most processes, and two slaves are taken for a pair
//	PrepareTimers        A timerfd comes back early, armed or disarmed
//	FillGaps             Empty datagrams are dropped, and a whole queue if it begins with one
//	KeepSocketFiles      A socket's file is removed if its first name was
//	OpenWithoutWriter    A FIFO is opened beside a writer, whose leaving is a hang-up
//	PostponeOwners       A file's signals are given to a thread before that exists
//	PostponeThreadFiles  A thread's files in /proc are opened before it exists
//	TakeLeasesOnce       A lease is taken through each copy of its descriptor
//	Repoint              Files are found by their old paths, and watched ones by their handles
//	WriteWatchPaths      A dump cannot find the path of a watched inode on overlayfs
//	Package cow          Only pages that CRIU restores itself are shared between parent and child
//	Package ipc          Each container is restored alone, and would get its own copy of what they share
//	Package quiet *      runc asks for a log of every step, which takes longer than many of them
//	Epolls *             A dump's time grows with the square of the files in an epoll set
//	KeepExternalMounts * A removed file that is mounted is made again, over the target's own
//	PostponeContinue *   A pending SIGCONT traps the first process, which a restore traces
//	RepeatWaits *        A wait that the freeze has interrupted fails with EINTR
//	RelabelSockets *     Sockets keep their old SELinux labels
package fixups
