package fixups

import (
	"errors"
	"io/fs"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/timerfd"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
)

// PrepareTimers corrects the timerfds that CRIU would restore wrongly.
func PrepareTimers(dir image.Dir) error {
	header, files, err := image.Read[fdinfo.FileEntry](dir.File("files"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil // CRIU will say so.
	}
	found := false
	for _, file := range files {
		if file.Tfd != nil {
			correctTimer(file.Tfd)
			found = true
		}
	}
	if !found {
		return err
	}
	return image.Write(dir.File("files"), header, files)
}

func correctTimer(timer *timerfd.TimerfdEntry) {
	idle := timer.GetVsec() == 0 && timer.GetVnsec() == 0
	// The kernel starts a periodic timer's next round only when it is read. Until then
	// it shows no time left, which CRIU takes for disarmed.
	if idle && timer.GetTicks() > 0 {
		timer.Vsec, timer.Vnsec = timer.Isec, timer.Insec
	}
	// CRIU makes the time left absolute by adding the clock's whole seconds. That
	// is up to a second early, and arms a timer that was not.
	if idle || timer.GetClockid() != unix.CLOCK_REALTIME {
		timer.SettimeFlags = new(uint32(0))
	}
}
