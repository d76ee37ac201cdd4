package store

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"encoding/gob"

	"github.com/klauspost/compress/s2"

	"drover.dev/drover/internal/errclass"
)

// An object is the magic, the version in one byte, and its content: compressed by S2, and sealed by AES-256-GCM
// together with those and its own name. A manifest, a layout and an index are encoded by gob.
const (
	magic   = "drover-snapshot"
	version = 1

	manifestSuffix = ".manifest"
	layoutSuffix   = ".layout"
	indexSuffix    = ".index"

	// maxInlineExtents keeps a manifest small. Memory of equal or scattered pages has an extent for each.
	maxInlineExtents = 1 << 14
)

// Key opens an object.
type Key [32]byte

type manifest struct {
	Files []file
	Packs []pack
	// Layout is set in place of Files.
	Layout *layoutEntry
}

// layout has the files of a manifest that would be too long with them.
type layout struct{ Files []file }

// layoutEntry has the length of a layout's object, and the sum of its extents.
type layoutEntry struct{ StoredBytes, ExtentBytes int64 }

// measure counts the files' extents, and their bytes.
func measure(files []file) (extents int, bytes int64) {
	for _, f := range files {
		extents += len(f.Extents)
		for _, e := range f.Extents {
			bytes += int64(e.Place.Length)
		}
	}
	return extents, bytes
}

// needs returns the length of each other object that a restore reads.
func (m *manifest) needs(ref Ref) map[string]int64 {
	sizes := map[string]int64{}
	for _, p := range m.Packs {
		sizes[p.Name] = p.StoredBytes
	}
	if m.Layout != nil {
		sizes[ref.object(layoutSuffix)] = m.Layout.StoredBytes
	}
	return sizes
}

type file struct {
	// Name is relative to the folder.
	Name string
	Size int64
	// Extents leave out what is all zeros.
	Extents []extent
}

// extent is a place's bytes, At an offset in a file.
type extent struct {
	At    int64
	Place place
}

// place is a range of a pack's content. Pack counts in the manifest's list.
type place struct{ Pack, Offset, Length int32 }

type pack struct {
	Name string
	Key  Key
	// ContentBytes is the length of its content, and StoredBytes that of its object.
	ContentBytes int32
	StoredBytes  int64
}

// index lists each distinct block of a snapshot.
type index struct {
	// Salt keeps a program from making two blocks with one sum.
	Salt [16]byte
	// Sums has sumBytes for each of Places.
	Sums   []byte
	Places []place
}

const sumBytes = 16

// sum is the first half of the SHA-256 of the salt and a block.
type sum [sumBytes]byte

func (k Key) aead() cipher.AEAD {
	block, _ := aes.NewCipher(k[:])                // The size is right,
	aead, _ := cipher.NewGCMWithRandomNonce(block) // and so is the cipher.
	return aead
}

// seal encrypts in place, as unseal decrypts. Both return a borrowed buffer.
func seal(name string, key Key, content []byte) []byte {
	header, aead := append([]byte(magic), version), key.aead()
	object := append(borrow(len(header) + s2.MaxEncodedLen(len(content)) + aead.Overhead())[:0], header...)
	compressed := s2.Encode(object[len(header):cap(object)], content)
	return aead.Seal(object, nil, compressed, append(header, name...))
}

func unseal(name string, key Key, object []byte) ([]byte, error) {
	compressed, err := decrypt(name, key, object)
	if err != nil {
		return nil, err
	}
	return s2.Decode(borrow(0), compressed)
}

func decrypt(name string, key Key, object []byte) ([]byte, error) {
	rest, ours := bytes.CutPrefix(object, []byte(magic))
	if !ours || len(rest) == 0 {
		return nil, errclass.SnapshotInvalid.Errorf("%s is cut short, or no part of a snapshot", name)
	} else if rest[0] != version {
		return nil, errclass.SnapshotInvalid.Errorf("%s has version %d, and this release reads only %d", name, rest[0], version)
	}
	compressed, err := key.aead().Open(rest[1:1], nil, rest[1:], append(bytes.Clone(object[:len(magic)+1]), name...))
	if err != nil {
		return nil, errclass.SnapshotInvalid.Errorf("%s was cut short or altered, or belongs to another pod or cluster", name)
	}
	return compressed, nil
}

type record interface{ manifest | layout | index }

func putRecord[R record](ctx context.Context, s *Store, name string, key Key, r *R) (int64, error) {
	var encoded bytes.Buffer
	if err := gob.NewEncoder(&encoded).Encode(r); err != nil {
		return 0, err
	}
	return s.put(ctx, name, key, encoded.Bytes())
}

func getRecord[R record](ctx context.Context, s *Store, name string, key Key) (*R, error) {
	encoded, err := s.get(ctx, name, key)
	if err != nil {
		return nil, err
	}
	r := new(R)
	if err := gob.NewDecoder(bytes.NewReader(encoded)).Decode(r); err != nil {
		return nil, errclass.SnapshotInvalid.Errorf("decode %s: %v", name, err)
	}
	return r, nil
}
