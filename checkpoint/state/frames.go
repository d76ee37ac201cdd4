package state

import (
	"encoding/binary"
	"fmt"
	"io"
	"sync"
)

// FrameVersion is that of every Frame.
const FrameVersion = 1

// FrameKind has a meaning for each part that is written in frames.
type FrameKind uint16

// Frame is the header of Length bytes at Offset in an object. It is encoded little-endian.
type Frame struct {
	Version uint16
	Kind    FrameKind
	Length  uint32
	Object  uint64
	Offset  int64
}

// ReadFrame reads a header.
func ReadFrame(r io.Reader) (f Frame, err error) {
	if err := binary.Read(r, binary.LittleEndian, &f); err != nil {
		return f, fmt.Errorf("read a frame of memory: %w", err)
	}
	if f.Version != FrameVersion {
		return f, fmt.Errorf("a frame of memory has version %d, want %d", f.Version, FrameVersion)
	}
	return f, nil
}

// OutOfBounds is the error for a frame that its receiver cannot take.
func (f Frame) OutOfBounds() error {
	return fmt.Errorf("a frame of kind %d, with %d bytes at %d, is unknown or out of bounds", f.Kind, f.Length, f.Offset)
}

// FrameWriter is safe for concurrent use.
type FrameWriter struct {
	mu sync.Mutex
	W  io.Writer
}

// Write writes a header, and the data that follows it.
func (f *FrameWriter) Write(header Frame, data []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	header.Version = FrameVersion
	if err := binary.Write(f.W, binary.LittleEndian, header); err != nil {
		return err
	}
	_, err := f.W.Write(data)
	return err
}

// Put is Write for a part that has one object.
func (f *FrameWriter) Put(kind FrameKind, offset uint64, data []byte) error {
	return f.Write(Frame{Kind: kind, Length: uint32(len(data)), Offset: int64(offset)}, data)
}
