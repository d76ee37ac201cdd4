package carry

import (
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
)

// terminal is what is unread at one end of a pseudo-terminal. CRIU would pass it through the line discipline
// again, in the original too, which translates and echoes it twice. So it is taken out before the dump.
type terminal struct {
	At proc.Descriptor
	// Output was unread at a master, and Input at a slave.
	Output, Input []byte
}

const (
	// lineDisciplineSize is how much the kernel has ready for a reader. The rest waits behind it.
	lineDisciplineSize = 4095
	refillPatience     = time.Second
)

func (s *Source) takeTerminals(c reach.Container, held *reach.Holdings) error {
	take := func(all []proc.Descriptor, drain func(fd int, t *terminal) error) error {
		return c.BorrowEach(all, func(d proc.Descriptor, fd int) error {
			t := terminal{At: d}
			err := drain(fd, &t)
			if len(t.Input)+len(t.Output) == 0 {
				return err
			}
			s.notes.Terminals = append(s.notes.Terminals, t)
			s.taken.Terminals = s.notes.Terminals
			return errors.Join(err, s.recordTaken())
		})
	}
	if err := take(held.Slaves, drainInput); err != nil {
		return err
	}
	return take(held.Masters, drainOutput)
}

func drainOutput(master int, t *terminal) error {
	packets, _ := unix.IoctlGetUint32(master, unix.TIOCGPKT)
	buffer := make([]byte, lineDisciplineSize+1)
	for reach.Readiness(master)&unix.POLLIN != 0 {
		n, err := unix.Read(master, buffer)
		if n <= 0 {
			return err
		}
		// In packet mode each read begins with a status.
		t.Output = append(t.Output, buffer[min(packets, 1):n]...)
	}
	return nil
}

// mayTakeInput is false for a terminal that is hung up, or has more input than can be put back. CRIU
// handles that rightly if it is not echoed.
func mayTakeInput(slave int) (bool, error) {
	const longestLine = 1024
	modes, err := unix.IoctlGetTermios(slave, unix.TCGETS)
	if errors.Is(err, unix.EIO) || errors.Is(err, unix.EBADF) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	unread, err := reach.UnreadBytes(slave)
	if unread < lineDisciplineSize-longestLine {
		return true, err
	} else if modes.Lflag&unix.ECHO != 0 {
		return false, reach.Refusal("has a terminal that echoes, and is full of unread input")
	}
	return false, nil
}

// drainInput yields what to type to get the same lines again, and the same beginning of one.
func drainInput(slave int, t *terminal) error {
	if may, err := mayTakeInput(slave); !may || err != nil {
		return err
	}
	own, err := reach.Reopen(slave, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer reach.Close(own)
	modes, err := unix.IoctlGetTermios(own, unix.TCGETS)
	if err != nil {
		return err
	}
	buffer := make([]byte, lineDisciplineSize+1)
	for modes.Lflag&unix.ICANON != 0 && reach.Readiness(own) == unix.POLLIN {
		n, err := unix.Read(own, buffer)
		if err != nil {
			return err
		}
		t.Input = append(t.Input, buffer[:n]...)
		if n == 0 || !endsLine(buffer[n-1], modes) {
			t.Input = append(t.Input, modes.Cc[unix.VEOF])
		}
	}
	return withModes(own, func(m *unix.Termios) { m.Lflag, m.Cc[unix.VMIN], m.Cc[unix.VTIME] = m.Lflag&^unix.ICANON, 1, 0 }, func() error {
		n, err := unix.Read(own, buffer)
		if errors.Is(err, unix.EAGAIN) {
			return nil
		}
		t.Input = append(t.Input, buffer[:max(n, 0)]...)
		return err
	})
}

func endsLine(last byte, modes *unix.Termios) bool {
	return last == '\n' || last != 0 && (last == modes.Cc[unix.VEOL] || last == modes.Cc[unix.VEOL2])
}

// withModes changes a terminal's modes while do runs.
func withModes(fd int, change func(*unix.Termios), do func() error) error {
	before, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil {
		return err
	}
	during := *before
	change(&during)
	if err := unix.IoctlSetTermios(fd, unix.TCSETS, &during); err != nil {
		return err
	}
	return errors.Join(do(), unix.IoctlSetTermios(fd, unix.TCSETS, before))
}

func refillTerminals(c reach.Container, terminals []terminal) (err error) {
	for _, t := range terminals {
		if len(t.Output) > 0 {
			err = errors.Join(err, c.Borrow(t.At, t.refillOutput))
		} else {
			err = errors.Join(err, c.Borrow(t.At, t.refillInput))
		}
	}
	return err
}

func (t terminal) refillInput(slave int) error {
	verbatim := func(m *unix.Termios) {
		m.Iflag, m.Lflag = m.Iflag&unix.IUTF8, m.Lflag&^(unix.ECHO|unix.ECHONL|unix.ISIG)
		for _, editing := range []int{unix.VERASE, unix.VKILL, unix.VWERASE, unix.VLNEXT, unix.VREPRINT} {
			m.Cc[editing] = 0
		}
	}
	return withModes(slave, verbatim, func() error {
		for i := range t.Input {
			if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(slave), unix.TIOCSTI, uintptr(unsafe.Pointer(&t.Input[i]))); errno != 0 {
				return fmt.Errorf("put back unread input: %w", errno)
			}
		}
		return nil
	})
}

func (t terminal) refillOutput(master int) error {
	opened, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, unix.O_WRONLY|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC)
	if errno != 0 {
		return fmt.Errorf("open the terminal's other end: %w", errno)
	}
	slave := int(opened)
	defer reach.Close(slave)
	return withModes(slave, func(m *unix.Termios) { m.Oflag &^= unix.OPOST }, func() error {
		deadline := time.Now().Add(refillPatience)
		for rest := t.Output; len(rest) > 0; {
			n, err := unix.Write(slave, rest[:pieceSize(len(rest))])
			rest = rest[max(n, 0):]
			switch {
			case errors.Is(err, unix.EAGAIN) && len(rest) == len(t.Output) && time.Now().Before(deadline):
				// Its output is stopped.
				_, _ = unix.IoctlSetInt(slave, unix.TCXONC, unix.TCOOFF), unix.IoctlSetInt(slave, unix.TCXONC, unix.TCOON)
			case errors.Is(err, unix.EAGAIN) && time.Now().Before(deadline):
				time.Sleep(time.Millisecond)
			case err != nil:
				return fmt.Errorf("%d of %d bytes of unread output do not fit: %w", len(rest), len(t.Output), err)
			default:
				awaitReadable(master, min(len(t.Output)-len(rest), lineDisciplineSize), deadline)
			}
		}
		return nil
	})
}

// pieceSize packs the kernel's buffers as full as any writer can. It allots them by the size of each write, and
// lets the last one exceed its limit.
func pieceSize(left int) int {
	const smallest, largest = 256, 1792
	if left <= 2*largest {
		return min(left, largest)
	}
	return min(left-2*largest, smallest)
}

// awaitReadable lets the kernel hand on what was written, which frees its buffers.
func awaitReadable(master, count int, deadline time.Time) {
	for time.Now().Before(deadline) {
		if ready, err := reach.UnreadBytes(master); ready >= count || err != nil {
			return
		}
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 1}, nil)
	}
}
