package segments

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/state"
)

// digestOf is the SHA-256 of a segment's pages that are not all zeros, each after its offset.
func digestOf(file *os.File) ([]byte, error) {
	hash, buffer, zeros := sha256.New(), make([]byte, blockSize), make([]byte, pageSize)
	for offset := int64(0); ; offset += blockSize {
		var err error
		if offset, err = file.Seek(offset, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			return hash.Sum(nil), nil
		} else if err != nil {
			return nil, err
		}
		n, err := file.ReadAt(buffer, offset)
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		clear(buffer[n:])
		for at := int64(0); at < int64(n); at += pageSize {
			if page := buffer[at:][:pageSize]; !bytes.Equal(page, zeros) {
				hash.Write(binary.LittleEndian.AppendUint64(nil, uint64(offset+at)))
				hash.Write(page)
			}
		}
	}
}

func (seg *segment) sendDigest(out *state.FrameWriter) error {
	digest, err := digestOf(seg.file)
	if err != nil {
		return err
	}
	return out.Write(state.Frame{Kind: frameDigest, Object: uint64(seg.id), Length: sha256.Size}, digest)
}

func (seg received) checkDigest(in io.Reader) error {
	want := make([]byte, sha256.Size)
	if _, err := io.ReadFull(in, want); err != nil {
		return err
	}
	digest, err := digestOf(seg.file)
	if err == nil && !bytes.Equal(digest, want) {
		return errors.New("the copy differs from it")
	}
	return err
}
