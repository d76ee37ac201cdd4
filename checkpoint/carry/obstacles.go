package carry

import (
	"errors"

	"drover.dev/drover/checkpoint/carry/sockets"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/internal/errclass"
)

// Obstacle is state that cannot be carried.
type Obstacle struct {
	// Pid is the process's on the node.
	Pid   int
	Class errclass.Class
	// Text continues a sentence about the process.
	Text string
}

// Obstacles looks at a running container for what Source.Begin would fail on, and changes nothing. It passes
// over whatever changes under it.
func Obstacles(cgroup freezer.Cgroup) (found []Obstacle) {
	c, err := reach.In(cgroup)
	if err != nil {
		return nil
	}
	held, err := c.Holdings()
	if err != nil {
		return nil
	}
	judge := func(all []proc.Descriptor, class errclass.Class, check func(fd int) error) {
		for _, d := range all {
			if text, refused := errors.AsType[reach.Refusal](c.Borrow(d, check)); refused {
				found = append(found, Obstacle{c[d.Pid], class, string(text)})
			}
		}
	}
	judge(held.UnixSockets, errclass.UnsupportedSocket, sockets.Check(c))
	judge(held.UDP, errclass.UnsupportedSocket, sockets.CheckUDP)
	judge(held.Slaves, errclass.Terminal, func(fd int) error { _, err := mayTakeInput(fd); return err })
	return found
}
