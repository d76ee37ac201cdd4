// Package throttle lowers a container's CPU limit for a while, on cgroup v1 and v2. The old limit is
// noted in a folder first, so that any later process can put it back.
package throttle

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc/freezer"
)

const (
	noteFile    = "cpu-limit.json"
	noteVersion = 1
	// leastQuota is the kernel's, in microseconds for each period.
	leastQuota = 1000
)

// note is a control file and what it held.
type note struct {
	Version int    `json:"version"`
	File    string `json:"file"`
	Content string `json:"content"`
}

// Limit holds the container with that process and ID to millicores, unless it has less already.
func Limit(pid int, id string, millicores int64, dir string) error {
	file, period, err := controlOf(pid)
	if err != nil {
		return err
	}
	if !strings.Contains(file, id) {
		return fmt.Errorf("pid %d is no longer in container %s: %w", pid, id, unix.ESRCH)
	}
	content, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	quota := max(period*millicores/1000, leastQuota)
	var present int64
	if _, _ = fmt.Sscan(string(content), &present); present > 0 && present <= quota {
		return nil
	}
	if _, err := os.Stat(filepath.Join(dir, noteFile)); err != nil {
		data, err := json.Marshal(note{noteVersion, file, string(content)})
		if err != nil {
			return err
		}
		if err := renameio.WriteFile(filepath.Join(dir, noteFile), data, 0o600); err != nil {
			return err
		}
	}
	return write(file, strconv.FormatInt(quota, 10))
}

// Lift undoes every Limit that used dir, if there was any. A cgroup that is gone is no error.
func Lift(dir string) error {
	data, err := os.ReadFile(filepath.Join(dir, noteFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	var old note
	if err := json.Unmarshal(data, &old); err != nil {
		return fmt.Errorf("read the container's own CPU limit: %w", err)
	} else if old.Version != noteVersion {
		return fmt.Errorf("the note of the container's own CPU limit has version %d, want %d", old.Version, noteVersion)
	}
	if err := write(old.File, old.Content); err != nil && !freezer.Gone(err) {
		return err
	}
	return os.Remove(filepath.Join(dir, noteFile))
}

// controlOf returns the file that begins with a process's quota, and the period of that.
func controlOf(pid int) (file string, period int64, err error) {
	folder, err := freezer.Folder(pid, "cpu")
	if err != nil {
		return "", 0, err
	}
	file = filepath.Join(folder, "cpu.max")
	periodFile := file
	if !freezer.Unified() {
		file, periodFile = filepath.Join(folder, "cpu.cfs_quota_us"), filepath.Join(folder, "cpu.cfs_period_us")
	}
	content, err := os.ReadFile(periodFile)
	if err != nil {
		return "", 0, err
	}
	text := strings.TrimSpace(string(content))
	period, err = strconv.ParseInt(text[strings.LastIndexByte(text, ' ')+1:], 10, 64)
	return file, period, err
}

func write(file, content string) error {
	control, err := os.OpenFile(file, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = control.WriteString(content)
	return errors.Join(err, control.Close())
}
