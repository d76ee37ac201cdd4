package main

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These are passed to call as numbers, so they must not be on a stack.
var (
	firstNode = uint64(1)
	undone    [2]struct {
		number       uint16
		change, flag int16
	}
)

// unchanged returns the check that something reads as it does now.
func unchanged(what string, read func() string) func() {
	before := read()
	return func() { equal(what, read(), before) }
}

// cpuTable knows only of the CPUs that its first machine can have, as a per-CPU allocator does.
func cpuTable() func() {
	known := strings.TrimSpace(string(get(os.ReadFile("/sys/devices/system/cpu/possible"))))
	return func() {
		for _, task := range get(os.ReadDir("/proc/self/task")) {
			equal("a thread's CPUs", status(get(strconv.Atoi(task.Name())), "Cpus_allowed_list"), known)
		}
		child := get(exec.Command("grep", "Cpus_allowed_list", "/proc/self/status").Output())
		equal("a child's CPUs", strings.Fields(string(child))[1], known)
	}
}

// threadSettings has threads that are pinned to the first and the last CPU, each with further settings of its own.
func threadSettings() func() {
	const bind, interleave, staticNodes, idleClass = 2, 3, 1 << 15, 3 << 13
	var allowed unix.CPUSet
	must(unix.SchedGetaffinity(0, &allowed))
	var cpus []int
	for cpu := range 1024 {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	_, noNUMA := os.Stat("/proc/self/numa_maps")
	describe := func() string {
		policies, _ := os.ReadFile("/proc/thread-self/numa_maps")
		return fmt.Sprint(status(unix.Gettid(), "Cpus_allowed_list"), get(unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0)),
			call(unix.SYS_IOPRIO_GET, 1, 0), strings.Fields(string(policies) + " . .")[1])
	}
	must(os.WriteFile("/proc/self/coredump_filter", []byte("0x17"), 0))
	checks := []func(){unchanged("the core dump filter", func() string { return string(get(os.ReadFile("/proc/self/coredump_filter"))) })}
	for i, cpu := range []int{cpus[0], cpus[len(cpus)-1], -1} {
		var check func()
		there := onThread(func() {
			if cpu >= 0 {
				var one unix.CPUSet
				one.Set(cpu)
				must(unix.SchedSetaffinity(0, &one))
				must(unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(1000+i), 0, 0, 0))
				call(unix.SYS_IOPRIO_SET, 1, 0, []uintptr{idleClass, 2<<13 | 6}[i])
			}
			if cpu >= 0 && noNUMA == nil {
				call(unix.SYS_SET_MEMPOLICY, []uintptr{bind, interleave | staticNodes}[i], uintptr(unsafe.Pointer(&firstNode)), 64)
			}
			check = unchanged("a thread's CPUs, timer slack, I/O priority and memory policy", describe)
		})
		checks = append(checks, func() { there(check) })
	}
	if noNUMA == nil {
		bound := uintptr(unsafe.Pointer(&mapWords(1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)[0]))
		call(unix.SYS_MBIND, bound, 1<<20, bind, uintptr(unsafe.Pointer(&firstNode)), 64)
		checks = append(checks, func() {
			policies := string(get(os.ReadFile("/proc/self/numa_maps")))
			equal("that a mapping is bound to a node", strings.Contains(policies, fmt.Sprintf("\n%x bind:0", bound)), true)
		})
	}
	return all(checks...)
}

// pidCounter requires each child to have a higher pid than the one before, which has ended.
func pidCounter() func() {
	spawn := func() int {
		child := exec.Command("true")
		must(child.Run())
		return child.Process.Pid
	}
	for range 40 {
		spawn()
	}
	last := spawn()
	return func() {
		next := spawn()
		equal(fmt.Sprintf("that pid %d is above %d", next, last), next > last, true)
		last = next
	}
}

// lockedMemory has a mapping that is locked on fault, and has all new ones locked so.
func lockedMemory() func() {
	flagsOf := func(mapping []byte) string {
		heading := regexp.MustCompile(fmt.Sprintf(`(?s)\n%x-.*?VmFlags:(.*?)\n`, unsafe.Pointer(&mapping[0])))
		return strings.Join(regexp.MustCompile(` l[of]`).FindAllString(string(heading.FindSubmatch(get(os.ReadFile("/proc/self/smaps")))[1]), -1), "")
	}
	fresh := func() []byte {
		return get(unix.Mmap(-1, 0, 32<<10, unix.PROT_READ|unix.PROT_WRITE|unix.PROT_EXEC, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	}
	onFault := fresh()
	call(unix.SYS_MLOCK2, uintptr(unsafe.Pointer(&onFault[0])), uintptr(len(onFault)), 1)
	onFault[0] = 7
	must(unix.Mlockall(unix.MCL_FUTURE | unix.MCL_ONFAULT))
	return func() {
		equal("the flags of a mapping that is locked on fault", flagsOf(onFault), " lo lf")
		equal("its first byte", onFault[0], 7)
		shared := get(unix.Mmap(-1, 0, 4096, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_ANONYMOUS))
		equal("the flags of a new mapping", flagsOf(shared), " lo lf")
		must(unix.Munmap(shared))
	}
}

// lockedFuture has a child that locks its future mappings, and has made none since.
func lockedFuture() func() {
	var asks, answers [2]int
	must(unix.Pipe(asks[:]))
	must(unix.Pipe(answers[:]))
	forkLocker(uintptr(asks[0]), uintptr(answers[1]))
	return func() {
		answer := []byte{0}
		get(unix.Write(asks[1], answer))
		get(unix.Read(answers[0], answer))
		equal("the error of dropping a new, locked page", unix.Errno(answer[0]), unix.EINVAL)
	}
}

var lockerAnswer byte

//go:nosplit
func forkLocker(asks, answers uintptr) {
	if fork() != 0 {
		return
	}
	answer := uintptr(unsafe.Pointer(&lockerAnswer))
	raw(unix.SYS_MLOCKALL, unix.MCL_FUTURE, 0, 0)
	for {
		raw(unix.SYS_READ, asks, answer, 1)
		page, _, _ := syscall.RawSyscall6(unix.SYS_MMAP, 0, 1, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS, ^uintptr(0), 0)
		_, _, errno := syscall.RawSyscall6(unix.SYS_MADVISE, page, 1, unix.MADV_DONTNEED, 0, 0, 0)
		raw(unix.SYS_MUNMAP, page, 1, 0)
		lockerAnswer = byte(errno)
		raw(unix.SYS_WRITE, answers, answer, 1)
	}
}

// writableCode has denied itself that.
func writableCode() func() {
	if unix.Prctl(unix.PR_SET_MDWE, unix.PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0) == unix.EINVAL {
		return func() {} // The kernel is older.
	}
	return func() {
		_, err := unix.Mmap(-1, 0, 1, unix.PROT_WRITE|unix.PROT_EXEC, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		equal[error]("the error of mapping writable code", err, unix.EACCES)
	}
}

func prctlMode(request int) int {
	mode, _ := unix.PrctlRetInt(request, 0, 0, 0, 0)
	return mode
}

// mergedPages lets its pages be merged, if the kernel can.
func mergedPages() func() {
	_ = unix.Prctl(unix.PR_SET_MEMORY_MERGE, 1, 0, 0, 0)
	merges := prctlMode(unix.PR_GET_MEMORY_MERGE)
	return func() { equal("PR_GET_MEMORY_MERGE", prctlMode(unix.PR_GET_MEMORY_MERGE), merges) }
}

// earlyMachineCheck has a thread that wants to hear early of damaged memory.
func earlyMachineCheck() func() {
	ask, answer := make(chan struct{}), make(chan int)
	go func() {
		runtime.LockOSThread()
		must(unix.Prctl(unix.PR_MCE_KILL, unix.PR_MCE_KILL_SET, unix.PR_MCE_KILL_EARLY, 0, 0))
		for range ask {
			answer <- prctlMode(unix.PR_MCE_KILL_GET)
		}
	}()
	check := func() {
		ask <- struct{}{}
		equal("the thread's PR_MCE_KILL", <-answer, unix.PR_MCE_KILL_EARLY)
	}
	check()
	return check
}

// stops has a child that SIGTSTP has stopped and that was not waited for, and one stopped by SIGTTIN that was.
func stops() func() {
	start := func(by unix.Signal) int {
		child := exec.Command("sleep", "9999")
		child.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		must(child.Start())
		must(child.Process.Signal(by))
		await("a stop", func() bool { return status(child.Process.Pid, "State")[0] == 'T' })
		return child.Process.Pid
	}
	report := func(pid, options int) unix.Signal {
		var info unix.Siginfo
		must(unix.Waitid(unix.P_PID, pid, &info, unix.WSTOPPED|unix.WNOHANG|options, nil))
		return unix.Signal((*[7]int32)(unsafe.Pointer(&info))[6]) // si_status
	}
	news := make(chan os.Signal, 8)
	signal.Notify(news, unix.SIGCHLD)
	unseen := start(unix.SIGTSTP)
	<-news
	seen := start(unix.SIGTTIN)
	<-news
	equal("the first report", report(seen, 0), unix.SIGTTIN)
	return func() {
		await("both to be stopped", func() bool { return status(unseen, "State")[:1]+status(seen, "State")[:1] == "TT" })
		equal("the stop that was not waited for", report(unseen, unix.WNOWAIT), unix.SIGTSTP)
		equal("the stop that was", report(seen, 0), 0)
		equal("the number of further SIGCHLDs", len(news), 0)
	}
}

// semaphoreUndo has a child that has taken from one semaphore and given to another, until it ends.
func semaphoreUndo() func() {
	const getValue, setValue, undo = 12, 16, 0x1000
	set := call(unix.SYS_SEMGET, unix.IPC_PRIVATE, 100, 0o600)
	call(unix.SYS_SEMCTL, set, 3, setValue, 5)
	undone[0].number, undone[0].change, undone[0].flag = 3, -2, undo
	undone[1].number, undone[1].change, undone[1].flag = 77, 300, undo
	values := func() [2]uintptr {
		return [2]uintptr{call(unix.SYS_SEMCTL, set, 3, getValue), call(unix.SYS_SEMCTL, set, 77, getValue)}
	}
	var holder int
	hold := func() {
		holder = forkHolder(set)
		await("the semaphores to be held", func() bool { return values() == [2]uintptr{3, 300} })
	}
	hold()
	return func() {
		equal("the values", values(), [2]uintptr{3, 300})
		must(unix.Kill(holder, unix.SIGKILL))
		get(unix.Wait4(holder, nil, 0, nil))
		equal("the values after their holder's end", values(), [2]uintptr{5, 0})
		hold()
	}
}

//go:nosplit
func forkHolder(set uintptr) int {
	pid := fork()
	if pid == 0 {
		raw(unix.SYS_SEMOP, set, uintptr(unsafe.Pointer(&undone)), uintptr(len(undone)))
	}
	for pid == 0 {
		raw(unix.SYS_PPOLL, 0, 0, 0)
	}
	return pid
}
