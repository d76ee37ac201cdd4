package proc

import (
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Package procfs reads these two files too. It takes three times as long, which a pause pays for each thread.

// Status is the text of a task's /proc/ID/status. It is empty for one that is gone.
type Status string

// StatusOf fails for a task that is so far gone that it has no ID.
func StatusOf(id int) (Status, error) {
	text, err := Read(id, "status")
	if err == nil && Status(text).InnerID() == 0 {
		return "", unix.ESRCH
	}
	return Status(text), err
}

// Field returns "" if this kernel does not show it.
func (s Status) Field(name string) string { return Field(string(s), name) }

// InnerID is the one that the task has in its container.
func (s Status) InnerID() int {
	ids := s.Field("NSpid")
	inner, _ := strconv.Atoi(ids[strings.LastIndexByte(ids, '\t')+1:])
	return inner
}

// Process is the pid of the task's.
func (s Status) Process() int {
	pid, _ := strconv.Atoi(s.Field("Tgid"))
	return pid
}

// Tracer is the pid of the process that traces the task, or 0 if there is none or it has ended.
func (s Status) Tracer() int {
	thread, _ := strconv.Atoi(s.Field("TracerPid"))
	if thread == 0 {
		return 0
	}
	status, _ := StatusOf(thread)
	return status.Process()
}

// Bytes adds up sizes, such as "RssAnon".
func (s Status) Bytes(names ...string) (sum uint64) {
	for _, name := range names {
		kibibytes, _ := strconv.ParseUint(strings.TrimSuffix(s.Field(name), " kB"), 10, 64)
		sum += kibibytes << 10
	}
	return sum
}

// User returns the task's real and effective user.
func (s Status) User() (actual, effective uint32) {
	_, _ = fmt.Sscan(s.Field("Uid"), &actual, &effective)
	return actual, effective
}

// HasSignal reports whether a set, such as "ShdPnd", has a signal.
func (s Status) HasSignal(set string, signal unix.Signal) bool {
	signals, _ := strconv.ParseUint(s.Field(set), 16, 64)
	return signals&(1<<(signal-1)) != 0
}

// Stat is a part of a task's stat file, by the names in proc(5). It is zero for one that is gone.
type Stat struct {
	PID, PPID, Session, TTY, TPGID        int
	Comm, State                           string
	CMinFlt, UTime, STime, CUTime, CSTime int
	NumThreads, ExitSignal, Processor     int
	Flags, Starttime, VSize, StartStack   uint64
}

// Exiting reports whether the task is on its way out.
func (s Stat) Exiting() bool {
	const exiting = 0x4 // PF_EXITING
	return s.Flags&exiting != 0
}

// StatOf has the times of a whole process, for which the kernel visits all its threads.
func StatOf(pid int) (Stat, error) { return readStat(pid, "stat") }

// StatOfThread has those of one thread.
func StatOfThread(tid int) (Stat, error) { return readStat(tid, "task/"+strconv.Itoa(tid)+"/stat") }

func readStat(id int, name string) (Stat, error) {
	const firstAfterName, lastUsed = 3, 39
	text, err := Read(id, name)
	if err != nil {
		return Stat{}, err
	}
	// A name may have spaces and brackets.
	opening, closing := strings.IndexByte(text, '('), strings.LastIndexByte(text, ')')
	fields := strings.Fields(text[closing+1:])
	if opening < 0 || closing < opening || len(fields) <= lastUsed-firstAfterName {
		return Stat{}, fmt.Errorf("the stat of task %d is malformed: %q", id, text)
	}
	signed := func(position int) int { n, _ := strconv.Atoi(fields[position-firstAfterName]); return n }
	unsigned := func(position int) uint64 {
		n, _ := strconv.ParseUint(fields[position-firstAfterName], 10, 64)
		return n
	}
	return Stat{
		PID: id, Comm: text[opening+1 : closing], State: fields[0], PPID: signed(4), Session: signed(6), TTY: signed(7), TPGID: signed(8),
		Flags: unsigned(9), CMinFlt: signed(11), UTime: signed(14), STime: signed(15), CUTime: signed(16), CSTime: signed(17), NumThreads: signed(20),
		Starttime: unsigned(22), VSize: unsigned(23), StartStack: unsigned(28), ExitSignal: signed(38), Processor: signed(lastUsed),
	}, nil
}
