package selftest

import (
	"bufio"
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
)

// SubjectCommand is the argument with which this program must run Subject.
const SubjectCommand = "self-test-subject"

// command is a line that Subject reads.
type command string

const (
	report command = ""
	// change changes its memory first.
	change command = "change"
	// These three begin exercises, and verify ends them.
	beHost  command = "host"
	beGuest command = "guest"
	welcome command = "welcome"
	verify  command = "verify"

	checksumIs = "checksum "
)

// Subject is the program that the self-test moves. It has threads, a listening
// socket, restartable sequences and random memory, whose checksum it writes for each line that it reads.
func Subject(in io.Reader, out io.Writer) error {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp4", ":0")
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()

	registration, err := registerSequences()
	if err != nil {
		return err
	}

	state := make([]byte, 4<<20)
	for i := range state {
		state[i] = byte(rand.Uint32())
	}
	begun := map[string]func() bool{}
	for lines := bufio.NewScanner(in); lines.Scan(); {
		if err := registration.check(); err != nil {
			return err
		}
		switch line := command(lines.Text()); line {
		case change:
			state[len(state)/2]++
		case verify:
			for name, holds := range begun {
				if !holds() {
					return fmt.Errorf("%s came out wrong", name)
				}
			}
		default:
			for name, begin := range exercises[line] {
				begun[name] = begin()
			}
		}
		if _, err := fmt.Fprint(out, checksumIs, crc32.ChecksumIEEE(state), "\n"); err != nil {
			return err
		}
	}
	return nil
}
