package carry

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// stop is a process that a signal has stopped, and what its parent knows of that.
type stop struct {
	// Parent is 0 for the container's first process.
	Pid, Parent int
	Signal      unix.Signal
	// Waitable means that the parent has yet to wait for the stop, and Announced that it has a SIGCHLD pending.
	Waitable, Announced bool
}

func readStop(halted tracee.Halted, pid int) (s stop, err error) {
	status, err := proc.StatusOf(pid)
	if err != nil {
		return s, err
	}
	s.Pid, s.Signal = status.InnerID(), halted.StopSignal(pid)
	parent := parentOf(pid)
	if !halted.Has(parent) {
		return s, nil
	}
	if status, err = proc.StatusOf(parent); err != nil {
		return s, err
	}
	s.Parent, s.Announced = status.InnerID(), isPending(parent, unix.SIGCHLD)
	err = halted.Borrow(parent, func(g *tracee.Guest) error {
		var signal int32 // The first field of a siginfo_t.
		info, err := g.Put(signal)
		if err == nil {
			_, err = g.Call(unix.SYS_WAITID, unix.P_PID, uint64(s.Pid), info, unix.WSTOPPED|unix.WNOHANG|unix.WNOWAIT|unix.WALL, 0)
		}
		if err == nil {
			err = g.Fetch(&signal)
		}
		s.Waitable = signal != 0
		return err
	})
	return s, err
}

func parentOf(pid int) int {
	stat, _ := proc.StatOf(pid)
	return stat.PPID
}

func isPending(pid int, signal unix.Signal) bool {
	status, _ := proc.StatusOf(pid)
	return status.HasSignal("ShdPnd", signal)
}

func (s *Source) takeStops(c reach.Container, _ *reach.Holdings) error {
	if len(s.notes.Stops) == 0 {
		return nil
	}
	s.taken.Stops = s.notes.Stops
	if err := s.recordTaken(); err != nil {
		return err
	}
	return loosenStops(c, s.notes.Stops)
}

// loosenStops turns each stopped process of a frozen container into one that is about to stop, which CRIU
// dumps as stopped. It runs no instruction in between, also if it is thawed. CRIU refuses a process that
// SIGTTIN or SIGTTOU has stopped, and on cgroup v1 a tracer would wait forever for one that any signal has.
func loosenStops(c reach.Container, stops []stop) error {
	return stopEach(c, stops, func(pid int, _ unix.Signal) error {
		return errors.Join(unix.Kill(pid, unix.SIGCONT), unix.Kill(pid, unix.SIGSTOP))
	})
}

func stopEach(c reach.Container, stops []stop, stopAnew func(pid int, signal unix.Signal) error) error {
	for _, s := range stops {
		pid, err := c.Pid(s.Pid)
		if err == nil {
			err = stopAnew(pid, s.Signal)
		}
		if err != nil {
			return fmt.Errorf("stop process %d anew: %w", s.Pid, err)
		}
	}
	return nil
}

// setStops stops each process by its own signal, and then keeps from the parents what they knew already.
func setStops(c reach.Container, halted tracee.Halted, stops []stop) error {
	if err := stopEach(c, stops, halted.Stop); err != nil {
		return err
	}
	for _, s := range stops {
		if s.Parent == 0 {
			continue
		}
		if err := c.Inside(halted, s.Parent, s.forget); err != nil {
			return fmt.Errorf("take the news of a stop from its parent: %w", err)
		}
	}
	return nil
}

func (s stop) forget(parent *tracee.Guest) error {
	if !s.Waitable {
		if _, err := parent.Call(unix.SYS_WAITID, unix.P_PID, uint64(s.Pid), 0, unix.WSTOPPED|unix.WNOHANG|unix.WALL, 0); err != nil {
			return err
		}
	}
	if s.Announced {
		return nil
	}
	const setSize = 8
	set, err := parent.Put([3]uint64{1 << (unix.SIGCHLD - 1)}) // A timeout of zero follows it.
	if err != nil {
		return err
	}
	if _, err := parent.Call(unix.SYS_RT_SIGTIMEDWAIT, set, 0, set+setSize, setSize); !errors.Is(err, unix.EAGAIN) {
		return err
	}
	return nil
}
