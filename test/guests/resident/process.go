package main

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

func status(pid int, field string) string {
	_, rest, _ := strings.Cut(string(get(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)))), "\n"+field+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value
}

// children are a zombie in a session of its own, a stopped child with a blocked
// signal pending, and an orphan whose session has lost its leader.
func children() func() {
	var zombie *exec.Cmd
	makeZombie := func() {
		zombie = exec.Command("sh", "-c", "exit 7")
		zombie.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
		must(zombie.Start())
		await("a zombie", func() bool { return status(zombie.Process.Pid, "State")[0] == 'Z' })
	}
	makeZombie()

	stopped := forkIdle()
	await("signals to be blocked", func() bool { return strings.HasPrefix(status(stopped, "SigBlk"), "ffff") })
	must(unix.Kill(stopped, unix.SIGUSR1))
	stop := func() {
		must(unix.Kill(stopped, unix.SIGSTOP))
		await("a stop", func() bool { return status(stopped, "State")[0] == 'T' })
	}
	stop()

	var orphan int
	get(fmt.Sscan(string(get(exec.Command("setsid", "sh", "-c", "sleep 9999 >/dev/null 2>&1 & echo $!").Output())), &orphan))
	describe := func() string {
		return fmt.Sprint(status(stopped, "SigBlk"), status(stopped, "ShdPnd"), " ", status(orphan, "PPid"), " ", status(orphan, "NSsid"), " ", status(orphan, "NSpgid"))
	}
	before := describe()

	return func() {
		equal("the zombie's state", status(zombie.Process.Pid, "State")[:1], "Z")
		_ = zombie.Wait()
		equal("the zombie's exit code", zombie.ProcessState.ExitCode(), 7)
		makeZombie()
		equal("the stopped child's state", status(stopped, "State")[:1], "T")
		equal("signals, parent, session and group", describe(), before)
		must(unix.Kill(stopped, unix.SIGCONT))
		await("the child to go on", func() bool { return status(stopped, "State")[0] == 'S' })
		stop()
	}
}

// signals keeps two real-time signals pending for a thread that blocks them and
// reads them from a signalfd.
func signals() func() {
	const number = 40
	requests, failures := make(chan struct{}), make(chan any)
	go func() {
		runtime.LockOSThread()
		var set unix.Sigset_t
		set.Val[0] = 1 << (number - 1)
		must(unix.PthreadSigmask(unix.SIG_BLOCK, &set, nil))
		fd := get(unix.Signalfd(-1, &set, unix.SFD_NONBLOCK|unix.SFD_CLOEXEC))
		var failure any
		for {
			for range 2 {
				must(unix.Tgkill(os.Getpid(), unix.Gettid(), number))
			}
			failures <- failure
			<-requests
			failure = attempt(func() {
				size := int(unsafe.Sizeof(unix.SignalfdSiginfo{}))
				equal("the number of pending signals", get(unix.Read(fd, make([]byte, 9*size)))/size, 2)
			})
		}
	}()
	<-failures
	return func() {
		requests <- struct{}{}
		equal("the thread's finding", <-failures, nil)
	}
}

// timers has one of each kind that ticks, and one that is far from expiring.
func timers() func() {
	const tick, far = 50 * time.Millisecond, time.Hour
	every := func(first, interval time.Duration) *unix.ItimerSpec {
		return &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(first)), Interval: unix.NsecToTimespec(int64(interval))}
	}
	alarms, posixTicks := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(alarms, unix.SIGALRM)
	signal.Notify(posixTicks, unix.SIGUSR2)
	get(unix.Setitimer(unix.ItimerReal, unix.MakeItimerval(tick, tick)))

	posixTimer := func(spec *unix.ItimerSpec) uintptr {
		var id int32
		event := [16]int32{2: int32(unix.SIGUSR2)} // struct sigevent
		_, _, errno := unix.Syscall(unix.SYS_TIMER_CREATE, unix.CLOCK_MONOTONIC, uintptr(unsafe.Pointer(&event)), uintptr(unsafe.Pointer(&id)))
		equal("timer_create's error", errno, 0)
		_, _, errno = unix.Syscall6(unix.SYS_TIMER_SETTIME, uintptr(id), 0, uintptr(unsafe.Pointer(spec)), 0, 0, 0)
		equal("timer_settime's error", errno, 0)
		return uintptr(id)
	}
	timerfd := func(spec *unix.ItimerSpec) int {
		fd := get(unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC))
		must(unix.TimerfdSettime(fd, 0, spec, nil))
		return fd
	}
	began := time.Now()
	posixTimer(every(tick, tick))
	farTimer, farFd := posixTimer(every(far, 0)), timerfd(every(far, 0))
	tickingFd, expiredFd := timerfd(every(tick, tick)), timerfd(every(1, 0))
	expired := func(fd int) bool {
		n, _ := unix.Read(fd, make([]byte, 8))
		return n == 8
	}

	return func() {
		for range 2 {
			for _, ticks := range []chan os.Signal{alarms, posixTicks} {
				await("a timer's signal", func() bool { return len(ticks) > 0 })
				<-ticks
			}
			await("a timerfd's tick", func() bool { return expired(tickingFd) })
		}
		equal("that an expiry is unread", expired(expiredFd), true)
		must(unix.TimerfdSettime(expiredFd, 0, every(1, 0), nil))

		var left [2]unix.ItimerSpec
		must(unix.TimerfdGettime(farFd, &left[0]))
		_, _, errno := unix.Syscall(unix.SYS_TIMER_GETTIME, farTimer, uintptr(unsafe.Pointer(&left[1])), 0)
		equal("timer_gettime's error", errno, 0)
		for _, spec := range left {
			if drift := far - time.Since(began) - time.Duration(spec.Value.Nano()); drift.Abs() > 10*time.Second {
				panic(fmt.Sprint("a timer is off by ", drift))
			}
		}
	}
}

// clock requires the monotonic clock never to go back or to outrun the wall's, and
// the root of a cgroup namespace to stay one.
func clock() func() {
	last := time.Now()
	inRoot := func() bool { return string(get(os.ReadFile("/proc/self/cgroup"))) == "0::/\n" }
	wasInRoot := inRoot()
	return func() {
		now := time.Now()
		if monotonic, wall := now.Sub(last), now.Round(0).Sub(last.Round(0)); monotonic <= 0 || monotonic > wall+time.Second {
			panic(fmt.Sprintf("the monotonic clock went %s in %s", monotonic, wall))
		}
		last = now
		equal("being at the root of the cgroup namespace", inRoot(), wasInRoot)
	}
}

// logs writes numbered lines to both streams, and is always in the middle of one.
func logs() func() {
	for _, stream := range []*os.File{os.Stdout, os.Stderr} {
		go func() {
			get(fmt.Fprint(stream, "line"))
			for number := 0; ; number++ {
				get(fmt.Fprintf(stream, " %d\nline", number))
				time.Sleep(5 * time.Millisecond)
			}
		}()
	}
	return func() {}
}
