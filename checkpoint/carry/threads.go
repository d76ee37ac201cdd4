package carry

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/affinity"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// threadState has a zero for whatever is as usual.
type threadState struct {
	Pid, Tid int
	// Affinity is set if the thread may not run on all of its container's CPUs.
	Affinity   []int
	IOPriority uintptr
	Policy     policy
	// MachineCheck holds its flags of PR_MCE_KILL.
	MachineCheck uint64
	// Files holds values by their names in the thread's folder of /proc.
	Files map[string]string
}

// needsCalls reports whether the thread has a setting that only it can make.
func (t threadState) needsCalls() bool { return t.hasPolicy() || t.MachineCheck != 0 }

// threadSettings are the files of /proc that CRIU does not restore, with their usual values.
var threadSettings = map[string]struct {
	usual string
	// prefix makes the kernel read a value as it shows it.
	prefix    string
	ofProcess bool
}{
	"timerslack_ns":   {usual: "50000"},
	"coredump_filter": {usual: "00000033", prefix: "0x", ofProcess: true},
}

const (
	ioPriorityOfThread   = 1 // IOPRIO_WHO_PROCESS
	ioPriorityClassShift = 13

	ownMachineCheck   = 0x80      // PF_MCE_PROCESS
	earlyMachineCheck = 0x8000000 // PF_MCE_EARLY
)

func (s *Source) readThreads(c reach.Container) error {
	for _, inner := range c.InnerPids() {
		for _, tid := range s.threads[inner] {
			t, err := readThread(c[inner], tid, s.pinned[tid])
			if err != nil {
				return fmt.Errorf("a thread of %s: %w", reach.Title(c[inner]), err)
			}
			if t.Tid != 0 {
				t.Pid = inner
				s.notes.Threads = append(s.notes.Threads, t)
			}
		}
	}
	return nil
}

// readThread leaves Tid zero if all is as usual.
func readThread(pid, tid int, pinned []int) (t threadState, err error) {
	t.Affinity = pinned
	if t.Policy, err = threadPolicy(tid); err != nil {
		return t, err
	}
	priority, _, errno := unix.Syscall(unix.SYS_IOPRIO_GET, ioPriorityOfThread, uintptr(tid), 0)
	if errno == 0 && priority>>ioPriorityClassShift != 0 {
		t.IOPriority = priority
	}
	stat, _ := proc.StatOfThread(tid)
	t.MachineCheck = stat.Flags & (ownMachineCheck | earlyMachineCheck)
	t.Files = map[string]string{}
	for name, setting := range threadSettings {
		if setting.ofProcess && tid != pid {
			continue
		}
		text, err := proc.Read(tid, name)
		if err != nil && !proc.Gone(err) { // A kernel may lack the file.
			return t, err
		}
		if value := strings.TrimSpace(text); value != "" && value != setting.usual {
			t.Files[name] = value
		}
	}
	if len(t.Affinity)+len(t.Files) == 0 && t.IOPriority == 0 && !t.needsCalls() {
		return t, nil
	}
	status, err := proc.StatusOf(tid)
	if err == nil {
		t.Tid = status.InnerID()
	}
	return t, err
}

func setThreads(c reach.Container, origin cpus, threads []threadState) error {
	here, err := cpusOf(c.First())
	if err != nil {
		return err
	}
	usable, err := origin.usableOn(here)
	if err != nil {
		return err
	}
	if len(usable) < len(here.Allowed) {
		if err := confine(c, usable); err != nil {
			return err
		}
	}
	return eachThread(c, threads, func(tid int, t threadState) (err error) {
		if len(t.Affinity) > 0 {
			err = affinity.CPUs(origin.fit(t.Affinity, usable)).Set(tid)
		}
		if t.IOPriority != 0 {
			if _, _, errno := unix.Syscall(unix.SYS_IOPRIO_SET, ioPriorityOfThread, uintptr(tid), t.IOPriority); errno != 0 {
				err = errors.Join(err, fmt.Errorf("set the I/O priority: %w", errno))
			}
		}
		for name, setting := range threadSettings {
			if value, noted := t.Files[name]; noted {
				err = errors.Join(err, os.WriteFile(fmt.Sprintf("/proc/%d/%s", tid, name), []byte(setting.prefix+value), 0))
			}
		}
		return err
	})
}

func setMachineChecks(c reach.Container, halted tracee.Halted, threads []threadState) error {
	threads = slices.DeleteFunc(slices.Clone(threads), func(t threadState) bool { return t.MachineCheck == 0 })
	return eachThread(c, threads, func(tid int, t threadState) error {
		when := uint64(unix.PR_MCE_KILL_LATE)
		if t.MachineCheck&earlyMachineCheck != 0 {
			when = unix.PR_MCE_KILL_EARLY
		}
		return halted.BorrowThread(tid, func(g *tracee.Guest) error {
			_, err := g.Call(unix.SYS_PRCTL, unix.PR_MCE_KILL, unix.PR_MCE_KILL_SET, when)
			return err
		})
	})
}

// eachThread gives do the ID that each thread has on the node.
func eachThread(c reach.Container, threads []threadState, do func(tid int, t threadState) error) error {
	onNode := map[int]int{}
	for _, t := range threads {
		pid, err := c.Pid(t.Pid)
		if err != nil {
			return err
		}
		if onNode[t.Pid] = pid; onNode[t.Tid] == 0 {
			tids, _ := proc.Threads(pid)
			for _, tid := range tids {
				if status, err := proc.StatusOf(tid); err == nil {
					onNode[status.InnerID()] = tid
				}
			}
		}
		if err = unix.ESRCH; onNode[t.Tid] != 0 {
			err = do(onNode[t.Tid], t)
		}
		if err != nil {
			return fmt.Errorf("thread %d of %s: %w", t.Tid, reach.Title(pid), err)
		}
	}
	return nil
}
