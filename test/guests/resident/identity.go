package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// These fixtures remember what the kernel has told them, and no system call can set.

func init() {
	fixtures["identities"] = func() func() { return identities("/", "/shared", "/dev/shm") }
	fixtures["claim-identities"] = func() func() { return identities("/claim") }
	fixtures["listings"], fixtures["start-times"], fixtures["cpu-clocks"] = listings, startTimes, cpuClocks
}

// identities holds one more file in each folder after each check.
func identities(folders ...string) func() {
	var checks []func()
	hold := func() {
		for _, folder := range folders {
			checks = append(checks, holdIdentity(get(os.CreateTemp(folder, "held"))))
		}
	}
	hold()
	return func() { all(checks...)(); hold() }
}

func holdIdentity(file *os.File) func() {
	describe := func(stat func(*unix.Stat_t) error) string {
		var s unix.Stat_t
		must(stat(&s))
		return fmt.Sprint(s.Dev, " ", s.Ino)
	}
	byDescriptor := func(s *unix.Stat_t) error { return unix.Fstat(int(file.Fd()), s) }
	first := describe(byDescriptor)
	return func() {
		equal(file.Name()+" by descriptor", describe(byDescriptor), first)
		equal(file.Name()+" by path", describe(func(s *unix.Stat_t) error { return unix.Stat(file.Name(), s) }), first)
		equal(file.Name()+" to a new child", string(get(exec.Command("stat", "-c", "%d %i", file.Name()).Output())), first+"\n")
		other := get(os.CreateTemp(filepath.Dir(file.Name()), "other"))
		equal("a new file's being taken for "+file.Name(), describe(func(s *unix.Stat_t) error { return unix.Stat(other.Name(), s) }) == first, false)
		must(other.Close())
	}
}

// listings reads a third of each folder in each of three checks.
func listings() func() {
	const names = 900
	var checks []func()
	for _, parent := range []string{"/", "/shared", "/dev/shm"} {
		folder := get(os.MkdirTemp(parent, "listed"))
		for i := range names {
			must(os.WriteFile(filepath.Join(folder, strconv.Itoa(i*7919%names)), nil, 0o600))
		}
		fd, seen, turn := get(unix.Open(folder, unix.O_RDONLY|unix.O_CLOEXEC, 0)), map[string]bool{}, 0
		checks = append(checks, func() {
			buffer := make([]byte, 512)
			for turn++; turn >= 3 || len(seen) < turn*names/3; {
				n := get(unix.Getdents(fd, buffer))
				if n == 0 {
					equal("the number of names in "+folder, len(seen), names)
					return
				}
				_, _, batch := unix.ParseDirent(buffer[:n], -1, nil)
				for _, name := range batch {
					equal("a second sight of "+name+" in "+folder, seen[name], false)
					seen[name] = true
				}
			}
		})
	}
	return all(checks...)
}

// startTimes has one more child after each check.
func startTimes() func() {
	started := func(pid int) int {
		line := string(get(os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))))
		return get(strconv.Atoi(strings.Fields(line[strings.LastIndexByte(line, ')'):])[20]))
	}
	known := map[int]int{os.Getpid(): started(os.Getpid())}
	return func() {
		child := exec.Command("sleep", "9999")
		must(child.Start())
		known[child.Process.Pid] = started(child.Process.Pid)
		for pid, first := range known {
			equal(fmt.Sprint("the start time of process ", pid), started(pid), first)
		}
	}
}

// cpuClocks runs its clocks on in each check, by more than a restore does.
func cpuClocks() func() {
	requests, failures := make(chan struct{}), make(chan any)
	go func() {
		runtime.LockOSThread()
		read := func() (clocks [3]time.Duration) {
			var now unix.Timespec
			var usage unix.Rusage
			for i, id := range []int32{unix.CLOCK_THREAD_CPUTIME_ID, unix.CLOCK_PROCESS_CPUTIME_ID} {
				must(unix.ClockGettime(id, &now))
				clocks[i] = time.Duration(now.Nano())
			}
			must(unix.Getrusage(unix.RUSAGE_SELF, &usage))
			clocks[2] = time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
			return clocks
		}
		var last [3]time.Duration
		for range requests {
			failures <- attempt(func() {
				now := read()
				for i := range now {
					equal(fmt.Sprint("CPU clock ", i, "'s going back from ", last[i], " to ", now[i]), now[i] < last[i], false)
				}
				for last = now; last[0] < now[0]+200*time.Millisecond; {
					last = read()
				}
			})
		}
	}()
	return func() {
		requests <- struct{}{}
		if failure := <-failures; failure != nil {
			panic(failure)
		}
	}
}
