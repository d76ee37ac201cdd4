// Package journal keeps the durable state of the attempts that a node takes part in.
//
// It is a bbolt file, because an update is made inside the pause: bbolt
// overwrites in place, where a new file would wait for the file system's own journal.
package journal

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"go.etcd.io/bbolt"
)

// version is that of each record.
const version = 1

const reservedBytes = 1 << 20

var bucket = []byte("attempts")

// Journal is safe for concurrent use.
type Journal struct{ db *bbolt.DB }

// Open fails if another process has the journal open.
func Open(path string) (*Journal, error) {
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{Timeout: 5 * time.Second, NoFreelistSync: true})
	if err != nil {
		return nil, fmt.Errorf("open the journal %s: %w", path, err)
	}
	err = db.Update(func(tx *bbolt.Tx) error {
		_, err := tx.CreateBucketIfNotExists(bucket)
		return err
	})
	if err == nil {
		err = reserve(db)
	}
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return &Journal{db}, nil
}

// reserve gives a new file pages to reuse, so that a commit needs no free space:
// staged memory may have filled the disk by then.
func reserve(db *bbolt.DB) error {
	if info, err := os.Stat(db.Path()); err != nil || info.Size() >= reservedBytes {
		return err
	}
	name := []byte("reserve")
	err := db.Update(func(tx *bbolt.Tx) error {
		filler, err := tx.CreateBucketIfNotExists(name)
		if err != nil {
			return err
		}
		return filler.Put(name, make([]byte, reservedBytes))
	})
	if err != nil {
		return err
	}
	return db.Update(func(tx *bbolt.Tx) error { return tx.DeleteBucket(name) })
}

// Close releases the file.
func (j *Journal) Close() error { return j.db.Close() }

// Put returns once the record is on disk.
func (j *Journal) Put(record Record) error {
	record.Version = version
	value, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return j.db.Update(func(tx *bbolt.Tx) error { return tx.Bucket(bucket).Put([]byte(record.Attempt.String()), value) })
}

// Delete forgets an attempt.
func (j *Journal) Delete(attempt Key) error {
	return j.db.Update(func(tx *bbolt.Tx) error { return tx.Bucket(bucket).Delete([]byte(attempt.String())) })
}

// All returns every record. One from a later release is an error: ignoring it
// could thaw a pod that runs elsewhere.
func (j *Journal) All() ([]Record, error) {
	var records []Record
	err := j.db.View(func(tx *bbolt.Tx) error {
		return tx.Bucket(bucket).ForEach(func(key, value []byte) error {
			var record Record
			if err := json.Unmarshal(value, &record); err != nil {
				return fmt.Errorf("journal record %s: %w", key, err)
			}
			if record.Version != version {
				return fmt.Errorf("journal record %s has version %d, and this release reads only %d", key, record.Version, version)
			}
			records = append(records, record)
			return nil
		})
	})
	return records, err
}
