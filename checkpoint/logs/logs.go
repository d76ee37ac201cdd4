// Package logs makes a replacement's log begin with what the old container's held.
package logs

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
)

// longestLine is far above where containerd breaks a line.
const longestLine = 1 << 20

// Sender follows the log file at a path, through its rotations. Close it.
type Sender struct {
	Path string

	file *os.File
	// sent is how much of file has been sent.
	sent int64
}

// Send writes the whole lines that have come since the last call.
func (s *Sender) Send(w io.Writer) error {
	current, err := os.Open(s.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return s.sendRest(w) // It is being rotated.
	} else if err != nil {
		return err
	}
	now, _ := current.Stat()
	if before, _ := s.file.Stat(); before != nil && os.SameFile(before, now) {
		return errors.Join(current.Close(), s.sendRest(w))
	}
	err = s.sendRest(w)
	s.Close()
	s.file, s.sent = current, 0
	return errors.Join(err, s.sendRest(w))
}

func (s *Sender) sendRest(w io.Writer) error {
	for buffer := make([]byte, longestLine); s.file != nil; {
		n, err := s.file.ReadAt(buffer, s.sent)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if n < len(buffer) {
			n = bytes.LastIndexByte(buffer[:n], '\n') + 1
		}
		if _, err := w.Write(buffer[:n]); err != nil {
			return err
		}
		if s.sent += int64(n); n < len(buffer) {
			break
		}
	}
	return nil
}

// Close lets go of the file.
func (s *Sender) Close() { _ = s.file.Close() }

// Append adds what was sent to the log of a container that has written nothing yet.
func Append(path string, r io.Reader) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o640)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, r)
	return errors.Join(err, file.Close())
}
