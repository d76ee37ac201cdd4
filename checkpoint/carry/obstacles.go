package carry

import (
	"errors"

	"drover.dev/drover/checkpoint/freezer"
)

// Obstacle is state that cannot be carried.
type Obstacle struct {
	// Pid is the process's on the node.
	Pid int
	// OfSocket tells a socket from a terminal.
	OfSocket bool
	// Text continues a sentence about the process.
	Text string
}

// refusal is the error for an Obstacle.
type refusal string

func (r refusal) Error() string { return "it " + string(r) }

// Obstacles looks at a running container for what Source.Begin would fail on, and changes nothing. It passes
// over whatever changes under it.
func Obstacles(cgroup freezer.Cgroup) (found []Obstacle) {
	c, err := containerOf(cgroup)
	if err != nil {
		return nil
	}
	held, err := c.holdings()
	if err != nil {
		return nil
	}
	judge := func(all []descriptor, ofSocket bool, check func(fd int) error) {
		for _, d := range all {
			if text, refused := errors.AsType[refusal](c.borrow(d, check)); refused {
				found = append(found, Obstacle{c[d.Pid], ofSocket, string(text)})
			}
		}
	}
	names := &socketNames{container: c}
	judge(held.unixSockets, true, names.add)
	judge(held.udp, true, func(fd int) error { _, err := isCorked(fd); return err })
	judge(held.slaves, false, func(fd int) error { _, err := mayTakeInput(fd); return err })
	return found
}
