package shim

import (
	"os/exec"
	"runtime"

	"github.com/containerd/go-runc"
)

// lastingParent starts runc from a thread that never ends. runc is killed when the thread that started it ends, and
// containerd's reaper gives that thread back to Go, where proc.OnSpareThread may use it up.
type lastingParent struct {
	runc.ProcessMonitor
	work chan func()
}

func newLastingParent(reaper runc.ProcessMonitor) lastingParent {
	p := lastingParent{reaper, make(chan func())}
	go func() {
		runtime.LockOSThread()
		for do := range p.work {
			do()
		}
	}()
	return p
}

// StartLocked implements runc.ProcessMonitor.
func (p lastingParent) StartLocked(cmd *exec.Cmd) (exits chan runc.Exit, err error) {
	started := make(chan struct{})
	p.work <- func() {
		defer close(started)
		exits, err = p.Start(cmd)
	}
	<-started
	return exits, err
}
