package segments

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/state"
)

// linkDir is the folder, in a container's, with a link to each of a Receiver's memfds.
const linkDir = "segments"

// Receiver keeps one container's segments, for as long as it is open.
type Receiver struct {
	dir      string
	segments map[ID]received
	// Allocate, if set, gives a range of a memfd its pages before they are written.
	Allocate func(fd int, offset, length int64) error
}

type received struct {
	file *os.File
	size int64
}

// NewReceiver takes the container's folder, for Open.
func NewReceiver(dir string) *Receiver {
	return &Receiver{dir: filepath.Join(dir, linkDir), segments: map[ID]received{}}
}

// Receive applies one pass. One that is cut short is an error.
func (r *Receiver) Receive(in io.Reader) error {
	named, buffer := map[ID]bool{}, make([]byte, blockSize)
	for {
		f, err := state.ReadFrame(in)
		if err != nil {
			return err
		}
		seg, length := r.segments[ID(f.Object)], int64(f.Length)
		inBounds := named[ID(f.Object)] && length > 0 && length <= blockSize && f.Offset >= 0 && f.Offset <= seg.size-length
		switch {
		case f.Kind == frameEnd:
			return r.dropAllBut(named)
		case f.Kind == frameDrop && !named[ID(f.Object)]:
			err = r.drop(ID(f.Object))
		case f.Kind == frameSegment && length <= maxName && len(named) < maxSegments:
			if _, err = io.ReadFull(in, buffer[:length]); err == nil && seg.file == nil {
				err = r.create(ID(f.Object), string(buffer[:length]), f.Offset)
			}
			named[ID(f.Object)] = true
		case f.Kind == framePages && inBounds:
			if _, err = io.ReadFull(in, buffer[:length]); err == nil {
				err = r.write(seg.file, f.Offset, buffer[:length])
			}
		case f.Kind == frameHole && inBounds:
			err = unix.Fallocate(int(seg.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, f.Offset, length)
		case f.Kind == frameDigest && named[ID(f.Object)]:
			err = seg.checkDigest(in)
		default:
			err = f.OutOfBounds()
		}
		if err != nil {
			return fmt.Errorf("shared memory %d: %w", ID(f.Object), err)
		}
	}
}

func (r *Receiver) create(id ID, name string, size int64) error {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), id.Key())
	r.segments[id] = received{file, size}
	return errors.Join(file.Truncate(size), os.MkdirAll(r.dir, 0o700),
		os.Symlink(fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd), filepath.Join(r.dir, id.Key())))
}

func (r *Receiver) write(file *os.File, offset int64, data []byte) error {
	if r.Allocate != nil {
		if err := r.Allocate(int(file.Fd()), offset, int64(len(data))); err != nil {
			return err
		}
	}
	_, err := file.WriteAt(data, offset)
	return err
}

func (r *Receiver) dropAllBut(named map[ID]bool) error {
	var errs []error
	for id := range r.segments {
		if !named[id] {
			errs = append(errs, r.drop(id))
		}
	}
	return errors.Join(errs...)
}

// drop empties it too: a CRIU that was launched has it open, and will restore a copy.
func (r *Receiver) drop(id ID) error {
	seg, has := r.segments[id]
	if !has {
		return nil
	}
	return errors.Join(seg.file.Truncate(0), r.release(id))
}

func (r *Receiver) release(id ID) error {
	defer delete(r.segments, id)
	_ = os.Remove(filepath.Join(r.dir, id.Key())) // Its folder may have gone before.
	return r.segments[id].file.Close()
}

// Close leaves the segments to the processes that map them.
func (r *Receiver) Close() error {
	var errs []error
	for id := range r.segments {
		errs = append(errs, r.release(id))
	}
	return errors.Join(errs...)
}

// Open opens the segments that another process's Receiver keeps for dir, and calls use with each one's key.
func Open(dir string, use func(key string, fd int) error) error {
	links, err := os.ReadDir(filepath.Join(dir, linkDir))
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	for _, link := range links {
		fd, err := unix.Open(filepath.Join(dir, linkDir, link.Name()), unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("open shared memory: %w", err)
		}
		err = use(link.Name(), fd)
		if _ = unix.Close(fd); err != nil {
			return err
		}
	}
	return err
}
