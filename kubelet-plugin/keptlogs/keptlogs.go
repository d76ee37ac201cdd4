// Package keptlogs keeps CRIU's logs of failed attempts after their staging folders have gone.
package keptlogs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

const (
	// maxTail is how much of the end of each log is kept.
	maxTail = 256 << 10
	// maxMigrations is how many migrations have their logs kept.
	maxMigrations = 50
)

// Dir has a file for each migration, named after its UID. Only root can read it, since CRIU logs registers and paths.
type Dir string

// Keep adds the logs in an attempt's staging folder to its migration's file, and drops the oldest files.
func (d Dir) Keep(migration types.UID, attempt int32, staging string) error {
	var text []byte
	containers, _ := os.ReadDir(staging) // An attempt may end before it has a folder.
	for _, container := range containers {
		for _, name := range []string{"dump.log", "restore.log"} {
			if log, _ := os.ReadFile(filepath.Join(staging, container.Name(), name)); len(log) > 0 {
				text = fmt.Appendf(text, "==> attempt %d, container %s, %s\n%s\n", attempt, container.Name(), name, log[max(0, len(log)-maxTail):])
			}
		}
	}
	if text == nil {
		return nil
	}
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return err
	}
	file, err := os.OpenFile(filepath.Join(string(d), string(migration)), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	return errors.Join(err, file.Close(), d.prune())
}

func (d Dir) prune() error {
	entries, err := os.ReadDir(string(d))
	written := map[string]time.Time{}
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			written[entry.Name()] = info.ModTime()
		}
	}
	slices.SortFunc(entries, func(a, b os.DirEntry) int { return written[a.Name()].Compare(written[b.Name()]) })
	for _, entry := range entries[:max(0, len(entries)-maxMigrations)] {
		err = errors.Join(err, os.RemoveAll(filepath.Join(string(d), entry.Name())))
	}
	return err
}
