package hook

import (
	"math/rand/v2"
	"runtime"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const maxEdits = 24

// request is what the program could not write itself; bpf/clerk.h says how the caller is kept waiting.
type request struct {
	// thread is its ID on the node. process only tells the threads of one from those of another.
	thread, process int32
	// stopping is set in the second request of a thread that has been given a SIGSTOP.
	stopping  uint32
	editCount uint32
	batch     batch
	edits     [maxEdits]edit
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
	turn     sync.Mutex
	stopping []*request
}

func startClerk(requests *ring, table Table) (*clerk, error) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, err
	}
	var cpus []int
	for cpu := 0; len(cpus) < allowed.Count(); cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	rand.Shuffle(len(cpus), func(i, j int) { cpus[i], cpus[j] = cpus[j], cpus[i] })
	cpus = cpus[:min(2, len(cpus))]
	c := &clerk{ring: requests, table: table, cpus: [2]int{cpus[0], cpus[len(cpus)-1]}}
	err := c.announce(false)
	if err == nil {
		c.quit, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	}
	if err != nil {
		return nil, err
	}
	for _, cpu := range cpus {
		c.threads.Go(func() { c.work(cpu) })
	}
	return c, nil
}

func (c *clerk) stop() {
	_, _ = unix.Write(c.quit, []byte{7: 1})
	c.threads.Wait()
	_ = unix.Close(c.quit)
}

// announce tells the program where the threads run, and whether a SIGCONT is on its way.
func (c *clerk) announce(continuing bool) error {
	state := value{uint64(c.cpus[0]), uint64(c.cpus[1])}
	if continuing {
		state[2] = 1
	}
	return c.table.entries.Put(&key{Kind: kindClerk}, &state)
}

// priorities are tried in order, since a cgroup may have no share of real time.
var priorities = []unix.SchedAttr{
	{Flags: unix.SCHED_FLAG_RESET_ON_FORK, Policy: unix.SCHED_FIFO, Priority: 1},
	{Flags: unix.SCHED_FLAG_RESET_ON_FORK, Nice: -20, Runtime: uint64(100 * time.Microsecond)},
}

func (c *clerk) work(cpu int) {
	runtime.LockOSThread() // The thread ends with this.
	var own unix.CPUSet
	own.Set(cpu)
	_ = unix.SchedSetaffinity(0, &own) // The CPU may have been taken from the shim, and callers then wait longer.
	for _, priority := range priorities {
		if unix.SchedSetAttr(0, &priority, 0) == nil {
			break
		}
	}
	for events := []unix.PollFd{{Fd: int32(c.ring.FD()), Events: unix.POLLIN}, {Fd: int32(c.quit), Events: unix.POLLIN}}; events[1].Revents == 0; {
		_, _ = unix.Poll(events, -1)
		c.takeTurn()
		c.serve()
		c.turn.Unlock()
	}
}

// takeTurn keeps the CPU for a while, since a caller that has made way would act on its SIGSTOP.
func (c *clerk) takeTurn() {
	for began := time.Now(); !c.turn.TryLock(); {
		if time.Since(began) > 200*time.Microsecond {
			c.turn.Lock()
			return
		}
	}
}

func (c *clerk) serve() {
	position := c.ring.served().Load()
	for first := true; first || len(c.stopping) > 0; first = false {
		for r, next := range c.ring.from(position) {
			if position = next; r.stopping != 0 {
				c.stopping = append(c.stopping, r)
			} else {
				r.apply(c.table)
			}
		}
		c.continueServed(position)
	}
	c.ring.served().Store(position)
}

// continueServed continues the stopping processes that have asked for nothing since the position.
func (c *clerk) continueServed(position uint64) {
	if len(c.stopping) == 0 {
		return
	}
	// Replacing an entry cannot fail.
	_ = c.announce(true)
	defer func() { _ = c.announce(false) }()
	waiting := c.stopping[:0]
	for _, stopping := range c.stopping {
		asksAgain := false
		for r := range c.ring.from(position) {
			asksAgain = asksAgain || r.process == stopping.process
		}
		if asksAgain {
			waiting = append(waiting, stopping)
		} else {
			_ = unix.Kill(int(stopping.thread), unix.SIGCONT) // It may have been killed.
		}
	}
	c.stopping = waiting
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
	if r.batch.end != 0 {
		r.relist(table)
	}
}

func spans(address uintptr, data []byte) ([]unix.Iovec, []unix.RemoteIovec) {
	return []unix.Iovec{{Base: unsafe.SliceData(data), Len: uint64(len(data))}}, []unix.RemoteIovec{{Base: address, Len: len(data)}}
}

func (r *request) read(address uintptr, data []byte) bool {
	local, remote := spans(address, data)
	n, _ := unix.ProcessVMReadv(int(r.thread), local, remote, 0)
	return n == len(data)
}

func (r *request) write(address uintptr, data []byte) {
	local, remote := spans(address, data)
	_, _ = unix.ProcessVMWritev(int(r.thread), local, remote, 0)
}
