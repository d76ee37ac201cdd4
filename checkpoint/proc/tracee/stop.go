package tracee

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// Stop has a halted process be stopped anew by a signal, for which it must have no handler. Its parent
// has been told when Stop returns. It runs no instruction.
func (h Halted) Stop(pid int, signal unix.Signal) error {
	var blocked uint64
	others := ^uint64(1 << (signal - 1))
	if err := errors.Join(signalMask(unix.PTRACE_GETSIGMASK, pid, &blocked), signalMask(unix.PTRACE_SETSIGMASK, pid, &others)); err != nil {
		return err
	}
	err := h.stopLeader(pid, signal)
	if err == nil && !h.IsStopped(pid) {
		// An orphaned process group ignores the terminal's signals.
		err = h.stopLeader(pid, unix.SIGSTOP)
	}
	if err := errors.Join(err, signalMask(unix.PTRACE_SETSIGMASK, pid, &blocked)); err != nil {
		return err
	} else if !h.IsStopped(pid) {
		return fmt.Errorf("process %d does not stop", pid)
	}
	for _, tid := range h.threads[pid] {
		if tid == pid {
			continue
		}
		// The stop of the group is the first thing that it finds.
		if h.stops[tid], err = resume(tid, 0); err != nil {
			return err
		}
	}
	return nil
}

// stopLeader has the leader take a SIGSTOP, and gives it the signal instead.
func (h Halted) stopLeader(pid int, signal unix.Signal) (err error) {
	if err := errors.Join(unix.Kill(pid, unix.SIGCONT), unix.Kill(pid, unix.SIGSTOP)); err != nil {
		return err
	}
	for {
		if status, err := resume(pid, 0); err != nil {
			return err
		} else if status>>16 == 0 && status.StopSignal() == unix.SIGSTOP {
			break
		}
	}
	if err := unix.PtraceInterrupt(pid); err != nil {
		return err
	}
	h.stops[pid], err = resume(pid, signal)
	return err
}

func resume(tid int, signal unix.Signal) (unix.WaitStatus, error) {
	if err := unix.PtraceCont(tid, int(signal)); err != nil {
		return 0, err
	}
	return awaitStop(tid)
}
