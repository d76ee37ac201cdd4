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

// changeLine makes Subject change its memory before it answers.
const changeLine = "change"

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
	for lines := bufio.NewScanner(in); lines.Scan(); {
		if err := registration.check(); err != nil {
			return err
		}
		if lines.Text() == changeLine {
			state[len(state)/2]++
		}
		if _, err := fmt.Fprintln(out, crc32.ChecksumIEEE(state)); err != nil {
			return err
		}
	}
	return nil
}
