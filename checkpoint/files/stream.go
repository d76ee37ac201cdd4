package files

import (
	"bufio"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/sys/unix"
)

// A pass is a gob stream: a header, then records up to opEnd. The bytes of an
// opWrite follow its record unencoded.
const (
	streamVersion = 1

	blockSize      = 64 << 10
	maxPathBytes   = unix.PathMax - 1
	maxRecordBytes = 4 * maxXattrBytes
)

var (
	// ErrInvalidStream marks a pass that is malformed, cut short or out of order.
	ErrInvalidStream = errors.New("invalid file stream")
	// ErrLimit marks a pass that goes beyond what a Receiver accepts.
	ErrLimit = errors.New("file stream exceeds a limit")
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrInvalidStream, fmt.Errorf(format, args...))
}

type header struct {
	Version int
	Pass    int // counts from 1
}

type operation uint8

const (
	// opRemove removes Path and all beneath it, if it exists.
	opRemove operation = iota + 1
	// opStash moves Path out of the tree into Slot, and opUnstash moves it back
	// to Path. Between them they express any set of renames.
	opStash
	opUnstash
	// opLink makes Path a hard link to Target.
	opLink
	// opCreate makes Path an empty inode of Format, or a symbolic link to
	// Target, and selects it. What a directory held before is left until opSweep.
	opCreate
	// opMerge makes sure that Path is a directory, and keeps what it holds.
	opMerge
	// opSelect selects Path, which must be of Format, for the operations below.
	opSelect
	opResize // to Length
	opWrite  // Length bytes at Offset
	opPunch  // a hole of Length bytes at Offset
	opMetadata
	// opSweep removes the stash, and whatever was found in a directory by
	// opCreate and has not been named since.
	opSweep
	opEnd
)

type record struct {
	Op             operation
	Path, Target   string
	Format         uint32
	Slot           int
	Offset, Length int64
	Metadata       *metadata
}

// validate checks all that can be checked without the file system.
func (r *record) validate() error {
	switch r.Op {
	case opRemove, opStash, opUnstash, opMerge:
		return validatePath(r.Path)
	case opLink:
		return errors.Join(validatePath(r.Path), validatePath(r.Target))
	case opCreate, opSelect:
		switch r.Format {
		case unix.S_IFDIR:
			if r.Path == rootPath {
				return nil
			}
		case unix.S_IFREG, unix.S_IFLNK, unix.S_IFIFO, unix.S_IFSOCK:
		default:
			return invalid("%.256q is a device node or of no known type (%#o)", r.Path, r.Format)
		}
		return validatePath(r.Path)
	case opResize, opWrite, opPunch:
		if r.Offset < 0 || r.Length < 0 || r.Offset+r.Length < 0 || r.Op == opWrite && r.Length > blockSize {
			return invalid("bad range of %d bytes at offset %d", r.Length, r.Offset)
		}
	case opMetadata:
		if r.Metadata == nil {
			return invalid("metadata is missing")
		}
		for _, a := range r.Metadata.Xattrs {
			if belongsToNode(a.Name) {
				return invalid("extended attribute %.256q may not be set", a.Name)
			}
		}
	case opSweep, opEnd:
	default:
		return invalid("unknown operation %d", r.Op)
	}
	return nil
}

// validatePath is fs.ValidPath for names that need not be UTF-8.
func validatePath(path string) error {
	if len(path) > maxPathBytes {
		return invalid("a path is longer than %d bytes", maxPathBytes)
	}
	for name := range strings.SplitSeq(path, "/") {
		if name == "" || name == "." || name == ".." || strings.IndexByte(name, 0) >= 0 {
			return invalid("path %q does not name an entry beneath the root", path)
		}
	}
	return nil
}

// encoder writes passes through one buffer, so that the pause allocates none.
// The first error of a pass sticks, and ends all writing.
type encoder struct {
	buf *bufio.Writer
	gob *gob.Encoder
	err error
}

func newEncoder() *encoder {
	return &encoder{buf: bufio.NewWriterSize(nil, 4*blockSize)}
}

func (e *encoder) start(w io.Writer, h header) {
	e.buf.Reset(w)
	e.gob = gob.NewEncoder(e.buf)
	e.err = e.gob.Encode(h)
}

func (e *encoder) put(r record) {
	if e.err == nil {
		e.err = e.gob.Encode(&r)
	}
}

func (e *encoder) putData(offset int64, data []byte) {
	if e.put(record{Op: opWrite, Offset: offset, Length: int64(len(data))}); e.err == nil {
		_, e.err = e.buf.Write(data)
	}
}

func (e *encoder) finish() error {
	if e.put(record{Op: opEnd}); e.err != nil {
		return e.err
	}
	return e.buf.Flush()
}

// decoder reads passes, within a budget for each record and one for each pass.
type decoder struct {
	src        *bufio.Reader
	gob        *gob.Decoder
	maxBytes   int64
	bytes      int64
	recordLeft int
}

func newDecoder() *decoder {
	return &decoder{src: bufio.NewReaderSize(nil, blockSize), maxBytes: maxStreamBytes}
}

func (d *decoder) Read(p []byte) (int, error) {
	if d.bytes >= d.maxBytes {
		return 0, fmt.Errorf("%w: more than %d bytes", ErrLimit, d.maxBytes)
	}
	if d.recordLeft == 0 {
		return 0, fmt.Errorf("a record is longer than %d bytes", maxRecordBytes)
	}
	n, err := d.src.Read(p[:min(int64(len(p)), int64(d.recordLeft), d.maxBytes-d.bytes)])
	d.bytes += int64(n)
	d.recordLeft -= n
	return n, err
}

// ReadByte keeps gob from buffering, and so from reading past a record.
func (d *decoder) ReadByte() (byte, error) {
	var b [1]byte
	_, err := io.ReadFull(d, b[:])
	return b[0], err
}

func (d *decoder) start(r io.Reader) (header, error) {
	var h header
	d.src.Reset(r)
	d.gob, d.recordLeft, d.bytes = gob.NewDecoder(d), maxRecordBytes, 0
	err := d.gob.Decode(&h)
	return h, readError(err)
}

func (d *decoder) record() (record, error) {
	var r record
	d.recordLeft = maxRecordBytes
	if err := d.gob.Decode(&r); err != nil {
		return r, readError(err)
	}
	return r, r.validate()
}

func (d *decoder) data(buf []byte) error {
	d.recordLeft = len(buf)
	_, err := io.ReadFull(d, buf)
	return readError(err)
}

func readError(err error) error {
	switch {
	case err == nil, errors.Is(err, ErrLimit):
		return err
	case errors.Is(err, io.EOF):
		err = io.ErrUnexpectedEOF
	}
	return invalid("%w", err)
}
