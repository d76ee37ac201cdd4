// Package hidden finds the threads that use a feature of which /proc shows nothing. It reads the kernel's own
// record of each thread, so it stops none and works on frozen ones.
package hidden

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/features"
	"drover.dev/drover/checkpoint/proc"
)

// ErrUnseen means that this kernel has no BTF, or does not let a BPF program read its memory.
var ErrUnseen = errors.New("the kernel's record of a thread cannot be read")

var finders = sync.OnceValues(newFinders)

// Users returns the threads of this PID namespace that use each feature.
func Users() (map[features.Feature][]int, error) {
	all, err := finders()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnseen, err)
	}
	users := map[features.Feature][]int{}
	for feature, f := range all {
		if users[feature], err = f.threads(); err != nil {
			return nil, fmt.Errorf("find the users of %s: %w", feature, err)
		}
	}
	return users, nil
}

// newFinders leaves out the features that this kernel lacks.
func newFinders() (map[features.Feature]*finder, error) {
	kernel, err := readLayout()
	if err != nil {
		return nil, err
	}
	all := map[features.Feature]*finder{}
	if bit, known := kernel.constant("syscall_work_bit", "SYSCALL_WORK_BIT_SYSCALL_USER_DISPATCH"); known {
		work := kernel.offset("task_struct", "thread_info") + kernel.offset("thread_info", "syscall_work")
		if all[features.SyscallDispatch], err = newFinder(kernel, mark{[]int32{work}, 1 << bit}); err != nil {
			return nil, err
		}
	}
	if _, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION); errno == 0 {
		all[features.Landlock], err = newLandlockFinder(kernel)
	}
	return all, err
}

// newLandlockFinder finds out where Landlock keeps a thread's domain. The security modules share one block of its
// credentials, in an order that is set at boot, so this looks for the word that only a confined thread has set.
func newLandlockFinder(kernel *layout) (*finder, error) {
	const wordSize, largestBlock = 8, 256
	confined, release, err := onSpareThread(enterLandlock)
	if err != nil {
		return nil, err
	}
	defer release()
	for word := int32(0); word < largestBlock; word += wordSize {
		f, err := newFinder(kernel, mark{[]int32{kernel.offset("task_struct", "real_cred"), kernel.offset("cred", "security"), word}, -1})
		if err != nil {
			return nil, err
		}
		if threads, _ := f.threads(); slices.Contains(threads, confined) && !slices.Contains(threads, os.Getpid()) {
			return f, nil
		}
		f.close()
	}
	return nil, errors.New("no word of a thread's credentials shows its Landlock domain")
}

func enterLandlock() error {
	rules := unix.LandlockRulesetAttr{Access_fs: unix.LANDLOCK_ACCESS_FS_MAKE_BLOCK}
	set, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, uintptr(unsafe.Pointer(&rules)), unsafe.Sizeof(rules.Access_fs), 0)
	if errno != 0 {
		return fmt.Errorf("make a Landlock ruleset: %w", errno)
	}
	defer func() { _ = unix.Close(int(set)) }()
	if _, _, errno := unix.Syscall(unix.SYS_LANDLOCK_RESTRICT_SELF, set, 0, 0); errno != 0 {
		return fmt.Errorf("enter a Landlock domain: %w", errno)
	}
	return nil
}

// onSpareThread changes a thread that runs nothing else, and that ends with release.
func onSpareThread(change func() error) (tid int, release func(), err error) {
	changed, released := make(chan error), make(chan struct{})
	go func() {
		_ = proc.OnSpareThread(func() error {
			tid = unix.Gettid()
			err := change()
			if changed <- err; err == nil {
				<-released
			}
			return nil
		})
	}()
	err = <-changed
	return tid, func() { close(released) }, err
}
