//! The small square that stands for a task, wherever the task appears.

use super::canvas::{Area, Canvas, FAR, text_width};

const HEIGHT: usize = 16;
const TEXT: usize = 10;

/// Draws the tasks' squares, all wide enough for the highest task number.
#[derive(Debug, Clone, Copy)]
pub struct Chips {
    /// The width of one square.
    pub width: usize,
}

impl Chips {
    /// For a plan of this many tasks.
    pub fn new(tasks: usize) -> Self {
        Self {
            width: text_width(&tasks.saturating_sub(1).to_string(), TEXT).max(14) + 4,
        }
    }

    /// A task's square. A far one is hatched as well as red, for those who cannot tell colours apart.
    pub fn task(self, task: usize, far: bool, tooltip: &str) -> Canvas {
        let mut chip = Canvas::default();
        chip.rect(
            self.area(),
            &colour(task),
            "none",
            if far { "" } else { tooltip },
        );
        if far {
            chip.rect(self.area(), "url(#far)", FAR, tooltip);
        }
        chip.label(self.area(), TEXT, &task.to_string());
        chip
    }

    /// A CPU that no task has: white if the job holds it, grey if not.
    pub fn empty(self, held: bool, tooltip: &str) -> Canvas {
        let mut chip = Canvas::default();
        chip.rect(
            self.area(),
            if held { "#ffffff" } else { "#cbd2d9" },
            "#cbd2d9",
            tooltip,
        );
        chip
    }

    fn area(self) -> Area {
        Area {
            width: self.width,
            height: HEIGHT,
            ..Area::default()
        }
    }
}

/// A task's colour. The hues are a golden angle apart, so that neighbouring tasks differ however many there are.
/// The lightness cycles too, to separate hues that come round again, and stays high enough for dark text.
fn colour(task: usize) -> String {
    let hue = (205.0 + task as f64 * 137.508) % 360.0;
    let lightness: f64 = [0.74, 0.85, 0.66][task / 8 % 3];
    let spread = 0.72 * (1.0 - lightness);
    let channel = |offset: f64| {
        let position = (offset + hue / 30.0) % 12.0;
        let level = lightness - spread * (position - 3.0).min(9.0 - position).clamp(-1.0, 1.0);
        (level * 255.0).round() as u8
    };
    format!(
        "#{:02x}{:02x}{:02x}",
        channel(0.0),
        channel(8.0),
        channel(4.0)
    )
}
