package store

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

const (
	packBytes = 4 << 20
)

var zeros [mostBlock]byte

// Writer makes one snapshot. It keeps about 2% of the memory's size. Only Sent and Scanned are safe for concurrent use.
type Writer struct {
	store *Store
	ref   Ref
	// base is drawn on by the first upload.
	base *Ref
	salt [16]byte
	hash hash.Hash

	packs  []*pack
	blocks map[sum]block
	// files is the folder as the latest of the uploads found it.
	files []file
	// pages has the sum of each whole page of its page files, or none for zeros.
	pages         map[string][]sum
	uploads       int32
	sent, scanned atomic.Int64
}

type block struct {
	place
	// seenIn is the latest upload that met it.
	seenIn int32
}

// NewWriter fails at once if the store cannot be written. It does without what is damaged of the base, which may be nil.
func (s *Store) NewWriter(ctx context.Context, ref Ref, base *Ref) (*Writer, error) {
	w := &Writer{store: s, ref: ref, base: base, hash: sha256.New(), blocks: map[sum]block{}, pages: map[string][]sum{}}
	_, _ = rand.Read(w.salt[:])
	_, err := putRecord(ctx, s, ref.object(indexSuffix), ref.Key, &index{})
	return w, err
}

// Sent returns the bytes uploaded so far.
func (w *Writer) Sent() int64 { return w.sent.Load() }

// Scanned returns the bytes read so far.
func (w *Writer) Scanned() int64 { return w.scanned.Load() }

// Unchanged reports whether a range of a page file is known to be as the last upload found it.
type Unchanged = func(path string, offset, length int64) bool

// Upload stores what the folder has and the store lacks. Nothing may change the folder meanwhile. pace is asked
// before each pack. After an error the Writer is of no further use.
func (w *Writer) Upload(ctx context.Context, dir string, unchanged Unchanged, pace func(ctx context.Context, bytes int) error) error {
	if w.base != nil && w.uploads == 0 {
		if err := w.drawOn(ctx, *w.base); err != nil && !isDamage(err) {
			return err
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(requestsAtOnce)
	w.uploads, w.files = w.uploads+1, nil
	u := &upload{Writer: w, group: group, pace: pace, unchanged: unchanged, cutter: newCutter()}
	err := fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		return u.addFile(ctx, dir, name)
	})
	if err == nil {
		u.flush(ctx)
	}
	if failed := group.Wait(); failed != nil {
		return failed
	}
	return err
}

// upload is one walk over the folder.
type upload struct {
	*Writer
	group     *errgroup.Group
	pace      func(ctx context.Context, bytes int) error
	unchanged Unchanged
	cutter    *cutter
	// open is the content of the pack that is being filled.
	open []byte
}

func (u *upload) addFile(ctx context.Context, dir, name string) error {
	r, err := os.Open(filepath.Join(dir, name))
	if err != nil {
		return err
	}
	defer func() { _ = r.Close() }()
	u.files = append(u.files, file{Name: name})
	f := &u.files[len(u.files)-1]
	if strings.HasSuffix(name, pagesSuffix) {
		return u.addPages(ctx, f, r)
	}
	return u.cutter.byContent(r, func(content []byte) error { return u.addBlock(ctx, f, u.keep(content), len(content)) })
}

// addPages reads only what may have changed, so that a frozen pod does not wait for all its memory to be read again.
func (u *upload) addPages(ctx context.Context, f *file, r *os.File) (err error) {
	const pagesAtOnce = mostBlock / pageBytes
	earlier := u.pages[f.Name]
	sums := make([]sum, 0, len(earlier))
	add := func(id sum, length int) error {
		if length == pageBytes {
			sums = append(sums, id)
		}
		return u.addBlock(ctx, f, id, length)
	}
	for err == nil {
		if first := len(sums); first+pagesAtOnce <= len(earlier) && u.unchanged(r.Name(), f.Size, mostBlock) {
			for _, id := range earlier[first:][:pagesAtOnce] {
				err = cmp.Or(err, add(id, pageBytes))
			}
		} else {
			err = u.cutter.byPages(r, f.Size, func(page []byte) error { return add(u.keep(page), len(page)) })
		}
	}
	if u.pages[f.Name] = sums; errors.Is(err, io.EOF) {
		return context.Cause(ctx)
	}
	return err
}

// addBlock lengthens the file by a block that is kept.
func (u *upload) addBlock(ctx context.Context, f *file, id sum, length int) error {
	if b := u.blocks[id]; id != (sum{}) {
		b.seenIn = u.uploads
		u.blocks[id] = b
		f.add(b.place)
	}
	u.scanned.Add(int64(length))
	if f.Size += int64(length); len(u.open) >= packBytes {
		u.flush(ctx)
	}
	return context.Cause(ctx)
}

// add appends an extent at the file's present end.
func (f *file) add(p place) {
	if n := len(f.Extents); n > 0 {
		if last := &f.Extents[n-1]; last.At+int64(last.Place.Length) == f.Size && last.Place.Pack == p.Pack && last.Place.Offset+last.Place.Length == p.Offset {
			last.Place.Length += p.Length
			return
		}
	}
	f.Extents = append(f.Extents, extent{f.Size, p})
}

// keep puts a block into the open pack, unless a pack has it. Zeros need none, and have no sum.
func (u *upload) keep(content []byte) sum {
	if bytes.Equal(content, zeros[:len(content)]) {
		return sum{}
	}
	var whole [sha256.Size]byte
	u.hash.Reset()
	u.hash.Write(u.salt[:])
	u.hash.Write(content)
	id := sum(u.hash.Sum(whole[:0]))
	if _, known := u.blocks[id]; !known {
		if u.open == nil {
			u.open = borrow(0)
		}
		u.blocks[id] = block{place: place{Pack: int32(len(u.packs)), Offset: int32(len(u.open)), Length: int32(len(content))}}
		u.open = append(u.open, content...)
	}
	return id
}

func (u *upload) flush(ctx context.Context) {
	content := u.open
	if u.open = nil; content == nil {
		return
	}
	p := &pack{Name: u.ref.object(fmt.Sprintf("-%d.pack", len(u.packs))), ContentBytes: int32(len(content))}
	_, _ = rand.Read(p.Key[:])
	u.packs = append(u.packs, p)
	u.group.Go(func() (err error) {
		defer giveBack(content)
		if err := u.pace(ctx, len(content)); err != nil {
			return err
		}
		p.StoredBytes, err = u.store.put(ctx, p.Name, p.Key, content)
		u.sent.Add(p.StoredBytes)
		return err
	})
}

// Seal makes a snapshot of what the latest Upload found.
func (w *Writer) Seal(ctx context.Context) error {
	// Only the packs in use are listed, so they are numbered anew.
	m, known, numbers := &manifest{Files: w.files}, &index{Salt: w.salt}, map[int32]int32{}
	for _, f := range m.Files {
		for i := range f.Extents {
			p := &f.Extents[i].Place
			if _, listed := numbers[p.Pack]; !listed {
				numbers[p.Pack], m.Packs = int32(len(m.Packs)), append(m.Packs, *w.packs[p.Pack])
			}
			p.Pack = numbers[p.Pack]
		}
	}
	for id, b := range w.blocks {
		if b.seenIn == w.uploads {
			b.Pack = numbers[b.Pack]
			known.Sums, known.Places = append(known.Sums, id[:]...), append(known.Places, b.place)
		}
	}
	indexBytes, err := putRecord(ctx, w.store, w.ref.object(indexSuffix), w.ref.Key, known)
	if err != nil {
		return err
	}
	if extents, bytes := measure(m.Files); extents > maxInlineExtents {
		stored, err := putRecord(ctx, w.store, w.ref.object(layoutSuffix), w.ref.Key, &layout{m.Files})
		if w.sent.Add(stored); err != nil {
			return err
		}
		m.Files, m.Layout = nil, &layoutEntry{stored, bytes}
	}
	manifestBytes, err := putRecord(ctx, w.store, w.ref.object(manifestSuffix), w.ref.Key, m)
	w.sent.Add(indexBytes + manifestBytes)
	return err
}
