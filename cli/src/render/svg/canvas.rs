//! SVG shapes. All text passes through here, and is escaped.

use crate::input::xml::escape;

/// The colour of ordinary text.
pub const INK: &str = "#1f2933";
/// The colour of captions.
pub const MUTED: &str = "#616e7c";
/// The colour that marks a far placement.
pub const FAR: &str = "#c81e1e";

/// A rectangle, in pixels from the top left.
#[derive(Debug, Clone, Copy, Default)]
pub struct Area {
    /// Its left edge.
    pub x: usize,
    /// Its top edge.
    pub y: usize,
    /// Its width.
    pub width: usize,
    /// Its height.
    pub height: usize,
}

/// A drawing that knows its size, so that it can be laid into another.
#[derive(Debug, Default)]
pub struct Canvas {
    /// How far right it reaches.
    pub width: usize,
    /// How far down it reaches.
    pub height: usize,
    body: String,
}

/// The width of text in a monospace font, whose characters are just over 0.6 em wide.
pub fn text_width(text: &str, size: usize) -> usize {
    (text.chars().count() * size * 61).div_ceil(100)
}

impl Canvas {
    /// A filled rectangle with an outline, and a tooltip unless that is empty.
    pub fn rect(&mut self, area: Area, fill: &str, stroke: &str, tooltip: &str) {
        let Area {
            x,
            y,
            width,
            height,
        } = area;
        let heavy = if stroke == FAR {
            " stroke-width=\"1.6\""
        } else {
            ""
        };
        self.body += &format!(
            "<rect x=\"{x}\" y=\"{y}\" width=\"{width}\" height=\"{height}\" rx=\"2\" fill=\"{fill}\" stroke=\"{stroke}\"{heavy}"
        );
        self.body += &match tooltip {
            "" => "/>\n".to_owned(),
            _ => format!("><title>{}</title></rect>\n", escape(tooltip)),
        };
        self.reach(x + width, y + height);
    }

    /// A line of text whose top left corner is at `x`, `y`.
    pub fn text(&mut self, x: usize, y: usize, size: usize, fill: &str, text: &str) {
        let baseline = y + size;
        self.body += &format!(
            "<text x=\"{x}\" y=\"{baseline}\" font-size=\"{size}\" fill=\"{fill}\">{}</text>\n",
            escape(text)
        );
        self.reach(x + text_width(text, size), baseline + size / 3);
    }

    /// Text in the middle of an area.
    pub fn label(&mut self, area: Area, size: usize, text: &str) {
        let x = area.x + area.width / 2;
        let y = area.y + area.height / 2 + size * 2 / 5;
        self.body += &format!(
            "<text x=\"{x}\" y=\"{y}\" font-size=\"{size}\" text-anchor=\"middle\">{}</text>\n",
            escape(text)
        );
    }

    /// Lays another drawing into this one.
    pub fn place(&mut self, x: usize, y: usize, part: &Self) {
        self.body += &format!("<g transform=\"translate({x} {y})\">\n{}</g>\n", part.body);
        self.reach(x + part.width, y + part.height);
    }

    /// Adds a drawing below what there is. An empty one takes no room.
    pub fn stack(&mut self, gap: usize, part: &Self) {
        if part.height > 0 {
            let y = if self.height == 0 {
                0
            } else {
                self.height + gap
            };
            self.place(0, y, part);
        }
    }

    /// Drawings side by side, in rows of at most `width`.
    pub fn flow(parts: &[Self], gap: usize, width: usize) -> Self {
        let mut all = Self::default();
        let (mut x, mut y) = (0, 0);
        for part in parts {
            if x > 0 && x + part.width > width {
                (x, y) = (0, all.height + gap);
            }
            all.place(x, y, part);
            x += part.width + gap;
        }
        all
    }

    /// This drawing in a box, `padding` from its edges.
    pub fn framed(&self, padding: usize, fill: &str, stroke: &str) -> Self {
        let mut frame = Self::default();
        let (width, height) = (self.width + 2 * padding, self.height + 2 * padding);
        frame.rect(
            Area {
                width,
                height,
                ..Area::default()
            },
            fill,
            stroke,
            "",
        );
        frame.place(padding, padding, self);
        frame
    }

    /// One line of text.
    pub fn line(size: usize, fill: &str, text: &str) -> Self {
        let mut line = Self::default();
        line.text(0, 0, size, fill, text);
        line
    }

    /// The whole file.
    pub fn document(&self, title: &str) -> String {
        let Self {
            width,
            height,
            body,
        } = self;
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" \
             font-family=\"DejaVu Sans Mono, Menlo, Consolas, monospace\" fill=\"{INK}\" role=\"img\">\n\
             <title>{}</title>\n\
             <defs><pattern id=\"far\" width=\"5\" height=\"5\" patternUnits=\"userSpaceOnUse\" patternTransform=\"rotate(45)\">\
             <rect width=\"1.2\" height=\"5\" fill=\"{FAR}\" opacity=\"0.45\"/></pattern></defs>\n{body}</svg>\n",
            escape(title)
        )
    }

    /// Grows the drawing so that it includes this point.
    fn reach(&mut self, x: usize, y: usize) {
        self.width = self.width.max(x);
        self.height = self.height.max(y);
    }
}
