package store

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/internal/errclass"
)

// Snapshot is one that the store has.
type Snapshot struct {
	store    *Store
	ref      Ref
	manifest *manifest
}

// Find opens a snapshot's manifest, and makes sure that each of its packs is there at its full length.
func (s *Store) Find(ctx context.Context, ref Ref) (*Snapshot, error) {
	m, err := getRecord[manifest](ctx, s, ref.object(manifestSuffix), ref.Key)
	if err != nil {
		return nil, err
	}
	sizes, err := s.list(ctx, ref.Lineage)
	if err != nil {
		return nil, err
	}
	for name, written := range m.needs(ref) {
		if size, there := sizes[name]; !there {
			return nil, missing(name)
		} else if size != written {
			return nil, errclass.SnapshotInvalid.Errorf("%s has %d bytes, and was written with %d", name, size, written)
		}
	}
	return &Snapshot{s, ref, m}, nil
}

func (p place) within(packs []pack) bool {
	return p.Pack >= 0 && int(p.Pack) < len(packs) && p.Offset >= 0 && p.Length >= 0 && p.Length <= packs[p.Pack].ContentBytes-p.Offset
}

// Bytes is the disk that a download takes.
func (s *Snapshot) Bytes() int64 {
	if s.manifest.Layout != nil {
		return s.manifest.Layout.ExtentBytes
	}
	_, total := measure(s.manifest.Files)
	return total
}

func (s *Snapshot) files(ctx context.Context) ([]file, error) {
	if s.manifest.Layout == nil {
		return s.manifest.Files, nil
	}
	l, err := getRecord[layout](ctx, s.store, s.ref.object(layoutSuffix), s.ref.Key)
	if err != nil {
		return nil, err
	}
	return l.Files, nil
}

// Authenticate reads the snapshot from one of its packs on, and begins no further pack after until. It returns
// the pack to go on with, or 0 at the end. It fits the controller's memory, so a layout above maxManifestBytes is left to Download.
func (s *Snapshot) Authenticate(ctx context.Context, first int, until time.Time) (next int, err error) {
	if l := s.manifest.Layout; first == 0 && l != nil && l.StoredBytes <= maxManifestBytes {
		if err := s.store.authenticate(ctx, s.ref.object(layoutSuffix), s.ref.Key); err != nil {
			return 0, err
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(requestsAtOnce)
	for next = first; next < len(s.manifest.Packs) && (next == first || time.Now().Before(until)); next++ {
		p := s.manifest.Packs[next]
		group.Go(func() error { return s.store.authenticate(ctx, p.Name, p.Key) })
	}
	if next >= len(s.manifest.Packs) {
		next = 0
	}
	return next, group.Wait()
}

// piece is what a pack has of one file.
type piece struct {
	name    string
	extents []extent
}

// Download makes the folder anew in dir. After an error, nothing there may be used.
func (s *Snapshot) Download(ctx context.Context, dir string) error {
	files, err := s.files(ctx)
	if err != nil {
		return err
	} else if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	pieces := make([][]piece, len(s.manifest.Packs))
	for _, f := range files {
		if err := create(root, f); err != nil {
			return err
		}
		for _, e := range f.Extents {
			if !e.Place.within(s.manifest.Packs) {
				return errclass.SnapshotInvalid.Errorf("the manifest places %s outside its packs", f.Name)
			}
			own := &pieces[e.Place.Pack]
			if len(*own) == 0 || (*own)[len(*own)-1].name != f.Name {
				*own = append(*own, piece{name: f.Name})
			}
			last := &(*own)[len(*own)-1]
			last.extents = append(last.extents, e)
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(requestsAtOnce)
	for i, p := range s.manifest.Packs {
		group.Go(func() error { return s.unpack(ctx, root, p, pieces[i]) })
	}
	return group.Wait()
}

func create(root *os.Root, f file) error {
	if err := root.MkdirAll(filepath.Dir(f.Name), 0o700); err != nil {
		return err
	}
	created, err := root.OpenFile(f.Name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(created.Truncate(f.Size), created.Close())
}

func (s *Snapshot) unpack(ctx context.Context, root *os.Root, p pack, pieces []piece) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	content, err := s.store.get(ctx, p.Name, p.Key)
	if err != nil {
		return err
	} else if len(content) != int(p.ContentBytes) {
		return errclass.SnapshotInvalid.Errorf("%s does not fit its manifest", p.Name)
	}
	defer giveBack(content)
	for _, piece := range pieces {
		out, err := root.OpenFile(piece.name, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		for _, e := range piece.extents {
			if err == nil {
				_, err = out.WriteAt(content[e.Place.Offset:][:e.Place.Length], e.At)
			}
		}
		if err := errors.Join(err, out.Close()); err != nil {
			return err
		}
	}
	return nil
}
