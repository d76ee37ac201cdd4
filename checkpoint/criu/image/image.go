// Package image reads and writes those of CRIU's images that are a plain list of
// messages. Fields that this release does not know are kept. go-criu's own codec
// would link the messages of every image, and knows no service files.
package image

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"google.golang.org/protobuf/proto"
)

// Header is the two magic numbers with which an image begins.
type Header [2]uint32

// MemfdHeader begins the image of memfd inodes.
var MemfdHeader = Header{0x54564319, 0x48453499}

// SocketQueuesHeader begins the image of what is unread on Unix sockets.
var SocketQueuesHeader = Header{0x54564319, 0x56264026}

// Message is a pointer to the generated type T.
type Message[T any] interface {
	*T
	proto.Message
}

// Read returns an image's entries.
func Read[T any, M Message[T]](path string) (Header, []M, error) {
	header, rest, err := load(path)
	var entries []M
	for err == nil && len(rest) > 0 {
		entries = append(entries, M(new(T)))
		rest, err = decode(rest, entries[len(entries)-1])
	}
	if err != nil {
		return header, nil, fmt.Errorf("image %s: %w", path, err)
	}
	return header, entries, nil
}

// Write replaces an image.
func Write[M proto.Message](path string, header Header, entries []M) error {
	records := make([]Record[M], len(entries))
	for i, entry := range entries {
		records[i].Entry = entry
	}
	return WriteRecords(path, header, records)
}

// replace does not truncate the old file, which would make ext4 write the new one to disk as it is closed.
func replace(path string, data []byte) error {
	if onDisk, err := filepath.EvalSymlinks(path); err == nil {
		path = onDisk
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}

// Rewrite replaces an image's entries with those that edit returns.
func Rewrite[T any, M Message[T]](path string, edit func([]M) ([]M, error)) error {
	header, entries, err := Read[T, M](path)
	if err != nil {
		return err
	}
	if entries, err = edit(entries); err != nil {
		return err
	}
	return Write(path, header, entries)
}

// Edit shows each entry of the images to change, and writes those images in which that has returned true.
func Edit[T any, M Message[T]](paths []string, change func(M) bool) error {
	for _, path := range paths {
		header, entries, err := Read[T, M](path)
		changed := false
		for _, entry := range entries {
			changed = change(entry) || changed
		}
		if changed {
			err = Write(path, header, entries)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
