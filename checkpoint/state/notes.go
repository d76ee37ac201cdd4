package state

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"reflect"
)

// Notes is the format of a T that a source writes down for a target. T has a field Version.
type Notes[T any] struct {
	// Subject completes "the notes on".
	Subject  string
	Version  int
	MaxBytes int64
}

// Write fails for notes that Read would refuse as too long.
func (n Notes[T]) Write(w io.Writer, notes *T) error {
	var encoded bytes.Buffer
	if err := gob.NewEncoder(&encoded).Encode(notes); err != nil {
		return err
	}
	if int64(encoded.Len()) > n.MaxBytes {
		return fmt.Errorf("the notes on %s take over %d bytes", n.Subject, n.MaxBytes)
	}
	_, err := encoded.WriteTo(w)
	return err
}

// Read refuses another version.
func (n Notes[T]) Read(r io.Reader) (*T, error) {
	notes := new(T)
	if err := gob.NewDecoder(io.LimitReader(r, n.MaxBytes)).Decode(notes); err != nil {
		return nil, fmt.Errorf("read the notes on %s, of at most %d bytes: %w", n.Subject, n.MaxBytes, err)
	}
	if version := reflect.ValueOf(notes).Elem().FieldByName("Version").Int(); int(version) != n.Version {
		return nil, fmt.Errorf("the notes on %s have version %d, and this node reads version %d", n.Subject, version, n.Version)
	}
	return notes, nil
}

// Save lets Load find the earlier notes or these, also if this process dies. It runs in the pause, so it does not sync.
func (n Notes[T]) Save(path string, notes *T) error {
	draft, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(n.Write(draft, notes), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}

// Load returns nil if there are none.
func (n Notes[T]) Load(path string) (notes *T, err error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return notes, nil
	} else if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return n.Read(file)
}
