package sleepers

import (
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// call is a system call. next is the address behind its instruction.
type call struct {
	number      uint64
	args        [6]uint64
	stack, next uint64
}

// currentCall returns the call in which a thread waits.
func currentCall(tid int) (c call, waits bool) {
	text, _ := proc.Read(tid, "syscall")
	words := strings.Fields(text)
	into := []*uint64{&c.number, &c.args[0], &c.args[1], &c.args[2], &c.args[3], &c.args[4], &c.args[5], &c.stack, &c.next}
	if len(words) != len(into) {
		return c, false // It runs, or is in no call.
	}
	for i, word := range words {
		*into[i], _ = strconv.ParseUint(word, 0, 64)
	}
	return c, true
}

type timeUnit int

const (
	// untimed calls have no timeout among their arguments, or one that is a point in time.
	untimed timeUnit = iota
	milliseconds
	// timespec is a pointer to one.
	timespec
)

// limit says where a call has its timeout.
type limit struct {
	unit     timeUnit
	argument int
	// remainder means that the next argument points to where the kernel writes the time left.
	remainder bool
}

// limit knows the calls that have done nothing if they are interrupted, and that the kernel or CRIU would end for it.
func (c call) limit() (_ limit, known bool) {
	switch c.number {
	case sysPoll:
		return limit{unit: milliseconds, argument: 2}, true
	case sysEpollWait, unix.SYS_EPOLL_PWAIT:
		return limit{unit: milliseconds, argument: 3}, true
	case unix.SYS_EPOLL_PWAIT2, unix.SYS_SEMTIMEDOP:
		return limit{unit: timespec, argument: 3}, true
	case unix.SYS_RT_SIGTIMEDWAIT:
		return limit{unit: timespec, argument: 2}, true
	case unix.SYS_IO_GETEVENTS:
		return limit{unit: timespec, argument: 4}, true
	case unix.SYS_NANOSLEEP:
		return limit{unit: timespec, argument: 0, remainder: true}, true
	case unix.SYS_CLOCK_NANOSLEEP:
		if c.args[1]&unix.TIMER_ABSTIME == 0 {
			return limit{unit: timespec, argument: 2, remainder: true}, true
		}
	case unix.SYS_FUTEX:
		const operation, wait, waitBitset = 0x7f, 0, 9
		if c.args[1]&operation == wait {
			return limit{unit: timespec, argument: 3}, true
		}
		return limit{}, c.args[1]&operation == waitBitset
	case unix.SYS_SEMOP, unix.SYS_ACCEPT, unix.SYS_ACCEPT4, unix.SYS_CONNECT, unix.SYS_SENDFILE, unix.SYS_SPLICE,
		unix.SYS_READ, unix.SYS_READV, unix.SYS_PREADV2, unix.SYS_RECVFROM, unix.SYS_RECVMSG, unix.SYS_RECVMMSG,
		unix.SYS_WRITE, unix.SYS_WRITEV, unix.SYS_PWRITEV2, unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.SYS_SENDMMSG:
		return limit{}, true
	}
	return limit{}, false
}

// outlastsStops reports a call that the kernel itself goes on with after a SIGCONT.
func (c call) outlastsStops() bool {
	return c.number == sysPoll || c.number == unix.SYS_FUTEX || c.number == unix.SYS_NANOSLEEP || c.number == unix.SYS_CLOCK_NANOSLEEP
}

func (l limit) hasRemainder(c call) bool { return l.remainder && c.args[l.argument+1] != 0 }

// isCountdown reports whether the kernel writes the time left over the timeout, as sleep(3) has it do.
func (l limit) isCountdown(c call) bool {
	return l.remainder && c.args[l.argument] == c.args[l.argument+1]
}

// read returns no more than 0 for a call that waits without end. A timeout that is not there has yet to be read by the kernel too.
func (l limit) read(peek peeker, tid int, c call) (_ time.Duration, there bool) {
	var spec unix.Timespec
	switch value := c.args[l.argument]; {
	case l.unit == milliseconds:
		return time.Duration(int32(value)) * time.Millisecond, true
	case l.unit == untimed, value == 0:
	default:
		if _, err := binary.Decode(peek(tid, value, binary.Size(spec)), binary.NativeEndian, &spec); err != nil {
			return 0, false
		}
	}
	if spec.Sec >= math.MaxInt64/int64(time.Second) {
		return 0, true
	}
	return time.Duration(spec.Nano()), true
}

// write leaves the program's own timespec alone, and the whole timeout if there is no place for another.
func (l limit) write(tid int, c *call, left time.Duration) {
	if l.unit == milliseconds {
		c.args[l.argument] = uint64((left + time.Millisecond - 1).Milliseconds())
	} else if place, has := spareMemory(*c); has {
		spec, _ := binary.Append(nil, binary.NativeEndian, unix.NsecToTimespec(int64(left)))
		if _, err := unix.PtracePokeData(tid, uintptr(place), spec); err == nil {
			c.args[l.argument] = place
		}
	}
}

// peeker returns as much of a thread's memory as is there. Unlike proc.Peek it does not wait for a page that a
// userfaultfd has yet to supply, since the caller may be the one to supply it.
type peeker func(tid int, address uint64, size int) []byte

func peekRunning(tid int, address uint64, size int) []byte {
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", tid))
	if err != nil {
		return nil
	}
	defer func() { _ = memory.Close() }()
	data := make([]byte, size)
	n, _ := memory.ReadAt(data, int64(address))
	return data[:n]
}

// peekStopped opens no file.
func peekStopped(tid int, address uint64, size int) []byte {
	data := make([]byte, size)
	n, _ := unix.PtracePeekData(tid, uintptr(address), data)
	return data[:n]
}

// IsRepeatable reports whether a call has done nothing if it was interrupted.
func IsRepeatable(number uint64, args [6]uint64) bool {
	_, known := call{number: number, args: args}.limit()
	return known
}
