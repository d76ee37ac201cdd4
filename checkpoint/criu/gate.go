package criu

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// The gate holds the first part of an option from the start. If the rest never comes, because this
	// process has died, CRIU refuses the option and exits before it has touched the container.
	optionBegun, optionEnded = "network-lock sk", "ip\n"

	// arrivalPatience bounds the wait for CRIU to reach the gate. One that is later only lengthens the pause.
	arrivalPatience = 2 * time.Second
)

// gate is a pipe that CRIU takes for its configuration file. So runc and CRIU start before the pause,
// and wait there.
type gate struct{ writer *os.File }

// newGate also returns the end that CRIU must inherit as gateFd.
func newGate(v view, dir Dir, configPath string) (_ gate, reader *os.File, err error) {
	link := dir.file("gate")
	if err := os.Symlink(fmt.Sprint("/proc/self/fd/", gateFd), link); err != nil {
		return gate{}, nil, err
	}
	if err := v.cover(configPath, link); err != nil {
		return gate{}, nil, err
	}
	reader, writer, err := os.Pipe()
	if err == nil {
		_, err = writer.WriteString(optionBegun)
	}
	return gate{writer}, reader, err
}

// newNamedGate makes a gate at path, for a CRIU that can be given no descriptor.
func newNamedGate(path string) (gate, error) {
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return gate{}, fmt.Errorf("make %s: %w", path, err)
	}
	writer, err := os.OpenFile(path, os.O_RDWR, 0)
	if err == nil {
		_, err = writer.WriteString(optionBegun)
	}
	return gate{writer}, err
}

// reached reports whether CRIU has begun to read.
func (g gate) reached() bool {
	unread, err := unix.IoctlGetInt(int(g.writer.Fd()), unix.TIOCINQ)
	return err != nil || unread == 0
}

// awaitArrival returns once CRIU reads from the gate, or has ended.
func (g gate) awaitArrival() {
	fds := []unix.PollFd{{Fd: int32(g.writer.Fd())}} // It reports only that no reader is left.
	for deadline := time.Now().Add(arrivalPatience); !g.reached() && time.Now().Before(deadline); {
		if ended, _ := unix.Poll(fds, 1); ended > 0 {
			return
		}
	}
}

// open lets CRIU go on, with these options.
func (g gate) open(options []byte) error {
	_, err := g.writer.Write(append([]byte(optionEnded), options...))
	return errors.Join(err, g.writer.Close())
}

// abandon makes a CRIU that still waits fail.
func (g gate) abandon() { _ = g.writer.Close() }
