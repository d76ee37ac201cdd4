// Package store keeps folders in a bucket, encrypted, so that a later snapshot shares what has not changed.
//
// A snapshot's objects are under the prefix of its lineage. Packs hold blocks of content, each pack under a key of its
// own. The manifest has the keys of those packs, and says which blocks make up which file, or names a layout that does. The index has the blocks' hashes, for the
// next snapshot. So a snapshot's key opens that snapshot and the packs that it draws on, and nothing else.
//
// Errors are of the class StoreFailed, or SnapshotInvalid if trying again cannot help.
package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"gocloud.dev/blob"
	"gocloud.dev/blob/fileblob"
	"gocloud.dev/gcerrors"
	"golang.org/x/sys/unix"

	"drover.dev/drover/internal/errclass"
)

const (
	// requestTimeout bounds each request, with the driver's own retries. For a pack it means about 140 KiB/s.
	requestTimeout = 30 * time.Second
	// requestsAtOnce is for one snapshot.
	requestsAtOnce = 4
	// maxObjectBytes allows the index of about 100 GiB of memory.
	maxObjectBytes = 1 << 30
	// maxManifestBytes allows the packs of about 1 TiB, and fits the controller's memory.
	maxManifestBytes = 32 << 20
)

// Ref names a snapshot, and opens it.
type Ref struct {
	// Lineage is common to the snapshots that may share packs. It and ID are plain names.
	Lineage, ID string
	Key         Key
}

func (r Ref) object(suffix string) string { return r.Lineage + "/" + r.ID + suffix }

// Store is an open bucket. Package drivers adds the clouds' schemes to file.
type Store struct {
	bucket *blob.Bucket
	// folder is set for the scheme file, whose driver neither syncs nor removes folders.
	folder string
}

// CheckURL fails for what can be no store's address.
func CheckURL(address string) error {
	parsed, err := url.Parse(address)
	switch {
	case err != nil || !blob.DefaultURLMux().ValidBucketScheme(parsed.Scheme):
		return errors.New("it is not a URL that begins with file://, s3://, gs:// or azblob://")
	case parsed.User != nil:
		return errors.New("it has credentials, which every node could read")
	case parsed.Scheme == fileblob.Scheme && (parsed.Host != "" || !filepath.IsAbs(parsed.Path)):
		return errors.New("a folder is written as file:///PATH")
	case parsed.Scheme != fileblob.Scheme && parsed.Host == "":
		return errors.New("it names no bucket")
	}
	return nil
}

// Open makes no folder, since that may be a volume which is not mounted. Close the result.
func Open(ctx context.Context, address string) (*Store, error) {
	return request(ctx, "open the store "+address, func(ctx context.Context) (_ *Store, err error) {
		s := &Store{}
		parsed, err := url.Parse(address)
		if err == nil && parsed.Scheme == fileblob.Scheme {
			s.folder = parsed.Path
			s.bucket, err = fileblob.OpenBucket(s.folder, &fileblob.Options{NoTempDir: true, Metadata: fileblob.MetadataDontWrite})
		} else if err == nil {
			s.bucket, err = blob.OpenBucket(context.WithoutCancel(ctx), address) // Credentials are renewed under that context.
		}
		return s, err
	})
}

// Close ends its connections. It does not wait, since the bucket waits for each request that hangs.
func (s *Store) Close() { go func() { _ = s.bucket.Close() }() }

// request returns at its deadline even from a mount that hangs, which no context interrupts.
func request[T any](ctx context.Context, what string, do func(context.Context) (T, error)) (result T, err error) {
	type answer struct {
		result T
		err    error
	}
	ctx, cancel := context.WithTimeoutCause(ctx, requestTimeout, errclass.StoreFailed.Errorf("%s: the store did not answer within %s", what, requestTimeout))
	defer cancel()
	answered := make(chan answer, 1)
	go func() {
		result, err := do(ctx)
		answered <- answer{result, err}
	}()
	select {
	case a := <-answered:
		if a.err == nil {
			return a.result, nil
		} else if _, lacking := errors.AsType[Missing](a.err); lacking {
			return result, a.err
		} else if ctx.Err() == nil {
			return result, errclass.Of(fmt.Errorf("%s: %w", what, a.err), errclass.StoreFailed)
		}
	case <-ctx.Done():
	}
	return result, context.Cause(ctx)
}

// put returns the bytes stored, once they are durable.
func (s *Store) put(ctx context.Context, name string, key Key, content []byte) (int64, error) {
	sealed := seal(name, key, content)
	return request(ctx, "write "+name, func(ctx context.Context) (int64, error) {
		defer giveBack(sealed)
		options := &blob.WriterOptions{ContentType: "application/octet-stream"}
		if s.folder == "" {
			return int64(len(sealed)), s.bucket.WriteAll(ctx, name, sealed, options)
		}
		// WriteAll would take longer over an MD5 than over all else, and a folder has nobody to check it.
		if err := s.bucket.Upload(ctx, name, bytes.NewReader(sealed), options); err != nil {
			return 0, err
		}
		path := filepath.Join(s.folder, name)
		return int64(len(sealed)), errors.Join(syncPath(path), uncache(path), syncPath(filepath.Dir(path)), syncPath(s.folder))
	})
}

func (s *Store) get(ctx context.Context, name string, key Key) ([]byte, error) {
	sealed, err := s.fetch(ctx, name)
	if err != nil {
		return nil, err
	}
	defer giveBack(sealed)
	return unseal(name, key, sealed)
}

// authenticate takes no more memory than the object has bytes.
func (s *Store) authenticate(ctx context.Context, name string, key Key) error {
	sealed, err := s.fetch(ctx, name)
	if err != nil {
		return err
	}
	defer giveBack(sealed)
	_, err = decrypt(name, key, sealed)
	return err
}

func (s *Store) fetch(ctx context.Context, name string) ([]byte, error) {
	return request(ctx, "read "+name, func(ctx context.Context) ([]byte, error) {
		r, err := s.bucket.NewReader(ctx, name, nil)
		if s.lacks(ctx, name, err) {
			return nil, missing(name)
		} else if err != nil {
			return nil, err
		}
		defer func() { _ = r.Close() }()
		if r.Size() < 0 || r.Size() > maxObjectBytes || r.Size() > maxManifestBytes && strings.HasSuffix(name, manifestSuffix) {
			return nil, errclass.SnapshotInvalid.Errorf("%s is larger than any that Drover writes", name)
		}
		sealed := borrow(int(r.Size()))
		if _, err = io.ReadFull(r, sealed); s.folder != "" {
			_ = uncache(filepath.Join(s.folder, name))
		}
		return sealed, err
	})
}

// lacks reports whether a request failed because the object is not there. A driver's word is not enough: that of S3
// also gives it for a missing bucket, and for any error with "301" in its text.
func (s *Store) lacks(ctx context.Context, name string, failure error) bool {
	if gcerrors.Code(failure) != gcerrors.NotFound {
		return false
	}
	page, _, err := s.bucket.ListPage(ctx, blob.FirstPageToken, 1, &blob.ListOptions{Prefix: name})
	return err == nil && (len(page) == 0 || page[0].Key != name)
}

// Missing is the error for an object that the store lacks. It is of the class SnapshotInvalid.
type Missing struct{ error }

func (m Missing) Unwrap() error { return m.error }

func missing(name string) error {
	return Missing{errclass.SnapshotInvalid.Errorf("the store lacks %s", name)}
}

// list returns the size of each object of a lineage.
func (s *Store) list(ctx context.Context, lineage string) (map[string]int64, error) {
	const pageSize = 1000
	sizes := map[string]int64{}
	for token := blob.FirstPageToken; len(token) > 0; {
		var err error
		from := token
		token, err = request(ctx, "list "+lineage, func(ctx context.Context) ([]byte, error) {
			page, next, err := s.bucket.ListPage(ctx, from, pageSize, &blob.ListOptions{Prefix: lineage + "/"})
			for _, object := range page {
				sizes[object.Key] = object.Size
			}
			return next, err
		})
		if err != nil {
			return nil, err
		}
	}
	return sizes, nil
}

func syncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

// uncache keeps a snapshot, which a node reads once at most, from crowding its pods' files out of the page cache.
func uncache(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close())
}
