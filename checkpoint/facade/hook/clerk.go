package hook

import (
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/sleepers"
	"drover.dev/drover/checkpoint/proc/tracee"
)

const maxEdits = 24

// request is what the program could not write itself; bpf/clerk.h says how the caller is kept waiting.
type request struct {
	// thread is its ID on the node.
	thread int32
	// stopping is set in the second request of a thread that has been given a SIGSTOP.
	stopping, editCount, _ uint32
	batch                  batch
	edits                  [maxEdits]edit
}

// edit with a length of 0 asks only for its page.
type edit struct {
	address uintptr
	value   [8]byte
	length  uint64
}

// clerk serves a pod's requests.
type clerk struct {
	ring  *ring
	table Table
	cpus  [2]int
	// quit is an eventfd.
	quit    int
	threads sync.WaitGroup

	// turn guards the rest.
	turn sync.Mutex
	// stopping holds, by thread, since when its process has been stopping.
	stopping map[int]time.Time
	// asleep holds the waits of the processes that were continued last, so that a further stop does not begin them anew.
	asleep sleepers.Sleepers
	// continued are those processes, until their threads have had time to wait again.
	continued   []int
	continuedAt time.Time
}

func startClerk(requests *ring, table Table) (*clerk, error) {
	cpus, err := allowedCPUs()
	if err != nil {
		return nil, err
	}
	rand.Shuffle(len(cpus), func(i, j int) { cpus[i], cpus[j] = cpus[j], cpus[i] })
	cpus = cpus[:min(2, len(cpus))]
	c := &clerk{ring: requests, table: table, cpus: [2]int{cpus[0], cpus[len(cpus)-1]}, stopping: map[int]time.Time{}, asleep: sleepers.Find(nil)}
	err = c.announce()
	if err == nil {
		c.quit, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	}
	if err != nil {
		return nil, err
	}
	for _, cpu := range cpus {
		goPinned(&c.threads, cpu, c.work)
	}
	return c, nil
}

func (c *clerk) stop() {
	_, _ = unix.Write(c.quit, []byte{7: 1})
	c.threads.Wait()
	_ = unix.Close(c.quit)
}

// announce tells the program where the threads run, and the agent how many processes are to be continued.
func (c *clerk) announce() error {
	return c.table.entries.Put(&key{Kind: kindClerk}, &value{uint64(c.cpus[0]), uint64(c.cpus[1]), uint64(len(c.stopping))})
}

func (c *clerk) work() {
	hasten()
	events := []unix.PollFd{{Fd: int32(c.ring.FD()), Events: unix.POLLIN}, {Fd: int32(c.quit), Events: unix.POLLIN}}
	for timeout := -1; events[1].Revents == 0; {
		_, _ = unix.Poll(events, timeout)
		c.turn.Lock()
		c.serve()
		if len(c.stopping) > 0 {
			c.continueStopped()
		} else if len(c.continued) > 0 && time.Since(c.continuedAt) > settling {
			c.asleep, c.continued = sleepers.Find(c.continued), nil
		}
		if timeout = -1; len(c.stopping)+len(c.continued) > 0 {
			timeout = 1
		}
		c.turn.Unlock()
	}
}

func (c *clerk) serve() {
	for r, next := range c.ring.from(c.ring.served().Load()) {
		if r.stopping != 0 {
			c.stopping[int(r.thread)] = time.Now()
			_ = c.announce() // Replacing an entry cannot fail.
		} else {
			r.apply(c.table)
		}
		c.ring.served().Store(next)
	}
}

// stopPatience is how long a thread that sleeps in the kernel, or is frozen, keeps its process from being continued.
const stopPatience = time.Second

// settling is how long the threads of a process that was continued are given to wait again.
const settling = 5 * time.Millisecond

// continueStopped waits for the whole process, since a SIGCONT would also release a thread that has yet to be served.
func (c *clerk) continueStopped() {
	for thread, since := range c.stopping {
		threads, _ := proc.Threads(thread)
		patient := time.Since(since) < stopPatience
		still, stopped := look(threads, patient)
		// A tracer may let a caller go during a look, whose stop then wakes threads that were seen still.
		if again, stoppedAgain := look(threads, patient); !still || !again || stopped != stoppedAgain {
			continue
		}
		if stopped {
			tracee.MendWaits(thread, c.asleep)
		}
		c.serve()
		callers := slices.DeleteFunc(slices.Clone(threads), func(id int) bool { return c.stopping[id].IsZero() })
		if still, stoppedSince := look(callers, patient); !stopped && (!still || stoppedSince) {
			continue
		}
		if len(threads) > 0 {
			_ = unix.Kill(thread, unix.SIGCONT) // It may have been killed.
			if c.continuedAt = time.Now(); !slices.Contains(c.continued, threads[0]) {
				c.continued = append(c.continued, threads[0])
			}
		}
		delete(c.stopping, thread)
		for _, caller := range callers {
			delete(c.stopping, caller)
		}
	}
	_ = c.announce()
}

// look reports whether none of the threads can run, and then whether a signal has stopped any. Otherwise tracers hold them all.
func look(threads []int, patient bool) (still, stopped bool) {
	for _, id := range threads {
		stat, _ := proc.StatOfThread(id)
		if stat.State == "R" || (stat.State == "S" || stat.State == "D") && patient {
			return false, false
		}
		stopped = stopped || stat.State == "T"
	}
	return true, stopped
}

// apply fails silently, when the thread has ended or its memory is gone.
func (r *request) apply(table Table) {
	var from [maxEdits]unix.Iovec
	var to [maxEdits]unix.RemoteIovec
	count := 0
	for i := range r.edits[:r.editCount] {
		e := &r.edits[i]
		if e.length == 0 {
			r.read(e.address, make([]byte, 1))
			continue
		}
		from[count], to[count] = unix.Iovec{Base: &e.value[0], Len: e.length}, unix.RemoteIovec{Base: e.address, Len: int(e.length)}
		count++
	}
	if count > 0 {
		_, _ = unix.ProcessVMWritev(int(r.thread), from[:count], to[:count], 0)
	}
	if r.batch.end != 0 && r.batch.isText != 0 {
		r.renameLocks(table)
	} else if r.batch.end != 0 {
		r.relist(table)
	}
}

func (r *request) read(address uintptr, data []byte) bool {
	n, _ := proc.Peek(int(r.thread), address, data)
	return n == len(data)
}

func (r *request) write(address uintptr, data []byte) { _, _ = proc.Poke(int(r.thread), address, data) }
