package store

import (
	"context"
	"maps"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"
)

// Sweep deletes all of a lineage that the snapshots to keep do not need. It asks for those only once it has
// listed the objects, so one that begins later is safe. keep must fail while any is being written.
func (s *Store) Sweep(ctx context.Context, lineage string, keep func() ([]Ref, error)) error {
	unneeded, err := s.list(ctx, lineage)
	if err != nil {
		return err
	}
	kept, err := keep()
	if err != nil {
		return err
	}
	for _, ref := range kept {
		m, err := getRecord[manifest](ctx, s, ref.object(manifestSuffix), ref.Key)
		if err != nil && isDamage(err) {
			return nil // What it needs is unknown, and it may yet be mended. Its own deletion frees the rest.
		} else if err != nil {
			return err
		}
		delete(unneeded, ref.object(manifestSuffix))
		delete(unneeded, ref.object(indexSuffix))
		for name := range m.needs(ref) {
			delete(unneeded, name)
		}
	}
	group, removing := errgroup.WithContext(ctx)
	group.SetLimit(requestsAtOnce)
	for name := range maps.Keys(unneeded) {
		group.Go(func() error { return s.remove(removing, name) })
	}
	if err := group.Wait(); err != nil || s.folder == "" {
		return err
	}
	// It stays unless it is empty.
	_, _ = request(ctx, "delete "+lineage, func(context.Context) (struct{}, error) {
		return struct{}{}, os.Remove(filepath.Join(s.folder, lineage))
	})
	return nil
}

func (s *Store) remove(ctx context.Context, name string) error {
	_, err := request(ctx, "delete "+name, func(ctx context.Context) (struct{}, error) {
		if err := s.bucket.Delete(ctx, name); !s.lacks(ctx, name, err) {
			return struct{}{}, err
		}
		return struct{}{}, nil
	})
	return err
}
